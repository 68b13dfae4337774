// How much a step was asked to do. Forty tokens are expected to take longer than four, and so is a longer
// episode.
#pragma once

#include <algorithm>
#include <cmath>
#include <optional>

#include "model/step.h"

namespace otelprof {

struct Load {
  // Empty if the step does not say. All are at least 1.
  static std::optional<Load> of(const Step& step) {
    const auto amount = [](auto count) { return std::max(static_cast<double>(count), 1.0); };
    if (step.begin.origin != Origin::Marked || step.phases.saw_backward()) {
      return std::nullopt;
    }
    if (const std::optional<Tokens>& tokens = step.inference.tokens) {
      return Load{amount(tokens->input), amount(tokens->sequences), amount(tokens->decode_passes)};
    }
    if (step.inference.context != 0) {
      return Load{amount(step.inference.context)};
    }
    if (step.inference.model.scales_with_inputs) {
      return Load{amount(step.evidence.input.elements)};
    }
    const auto counted = step.work.find("tokens");
    return counted != step.work.end() ? std::optional(Load{amount(counted->second)}) : std::nullopt;
  }

  // For a step that has no other load.
  static Load of_calls(const Step& step) {
    return {.calls = std::max(static_cast<double>(step.evidence.input.calls), 1.0)};
  }

  [[nodiscard]] double distance_to(const Load& other) const {
    const auto apart = [](double one, double another) { return std::abs(std::log(one / another)); };
    return apart(input, other.input) + apart(sequences, other.sequences) + apart(passes, other.passes) +
           apart(calls, other.calls);
  }

  // How many times as long as under `other` this phase may take. Small inputs and batches leave the hardware
  // idle, so halving them need not save any time. Halving the passes does.
  [[nodiscard]] double factor(Phase phase, const Load& other) const {
    if (calls > other.calls) {
      // Each call has its data, its turn of an environment and its part of the backward pass.
      return phase == Phase::Optimizer || phase == Phase::Compile ? 1 : calls / other.calls;
    }
    if (phase == Phase::Decode) {
      return passes / other.passes * std::max(sequences / other.sequences, 1.0);
    }
    const bool runs_model = phase == Phase::Prefill || phase == Phase::Forward || phase == Phase::NoGrad;
    return runs_model ? std::max(input / other.input, 1.0) : 1;
  }

  double input = 1;
  double sequences = 1;
  double passes = 1;
  // Of a model.
  double calls = 1;
};

}  // namespace otelprof
