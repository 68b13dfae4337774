#include "diagnose/detector.h"

#include <algorithm>
#include <numeric>
#include <tuple>
#include <utility>

#include "diagnose/causes.h"
#include "model/stacks.h"

namespace otelprof {
namespace {

constexpr size_t kMaxKinds = 16;

// What a step of another kind takes beyond the baseline's steps, in the phases in which it differs by design.
Nanos by_design(const Step& step, const StepKind& other, const Baseline& baseline) {
  const StepKind kind = step.kind();
  const auto excess = [&](Phase phase) { return std::max<Nanos>(baseline.excess(step, phase), 0); };
  Nanos time = kind.no_grad_passes != other.no_grad_passes ? excess(Phase::NoGrad) : 0;
  if (kind.optimizers != other.optimizers || kind.backward_passes != other.backward_passes) {
    time += excess(Phase::Forward) + excess(Phase::Backward) + excess(Phase::Optimizer) +
            excess(Phase::Collective);
  }
  // Many calls come with work of their own, such as their batches or a rollout's rewards.
  if (kind != other && std::cmp_greater_equal(baseline.extra_calls(step), StepKind::kManyPasses)) {
    time += excess(Phase::Data) + excess(Phase::Other);
  }
  return time;
}

std::optional<SlowStep> explain(Step& step, const Baseline& baseline) {
  for (StackSample& sample : step.evidence.samples) {
    sample.usual = baseline.usual(sample);
  }
  if (baseline.expects(step.evidence.input) &&
      accounts_for(causes::kInput.find(step, baseline), step, baseline)) {
    return std::nullopt;
  }
  const bool is_devices = accounts_for({baseline.excess_on_device(step)}, step, baseline);
  for (const Cause* cause : causes::kAll) {
    if (is_devices && !cause->may_be_on_device) {
      continue;
    }
    if (const Excess excess = cause->find(step, baseline); accounts_for(excess, step, baseline)) {
      const std::string times = format_duration(step.work_time()) + " against a usual " +
                                format_duration(baseline.usual()) +
                                (baseline.is_scaled() ? " for its size" : "");
      return SlowStep{cause->label, baseline.usual(), times + "; " + excess.text,
                      excess.stack, excess.detail,    excess.blamed,
                      excess.site};
    }
  }
  return std::nullopt;
}

}  // namespace

Excess sampled_excess(const Step& step, const Baseline& baseline, Sampled doing, const char* before,
                      const char* between) {
  const StackSample* sample = step.evidence.longest_sample();
  if (sample == nullptr || sample->count < 2 || sample->inside_op != (doing == Sampled::Op)) {
    return {};
  }
  // A line may be sampled while it does its usual work, so its phase must have been slow too. Time in `other`
  // or `optimizer` may have been assigned to another phase since the sample.
  Nanos in_phase = baseline.excess(step, sample->phase);
  if (sample->phase == Phase::Other || sample->phase == Phase::Optimizer) {
    in_phase = std::max({in_phase, baseline.excess(step, Phase::Forward),
                         baseline.excess(step, Phase::NoGrad), baseline.excess(step, Phase::Optimizer)});
  }
  // A request's trace may have no span for the phase, as when the whole step is one forward pass.
  const Phase phase = sample->phase == Phase::Other && sample->in_model ? Phase::Forward : sample->phase;
  const bool names_phase =
      phase == Phase::Prefill || phase == Phase::Decode || (step.begin.found && phase == Phase::Forward);
  return {std::min(sample->time - sample->usual, in_phase),
          // The first sample stands for some time before the line was reached.
          std::string(before) + " at least " +
              format_duration(std::min(sample->time - (sample->time / sample->count), step.work_time())) +
              (names_phase ? std::string(" of ") + kPhaseLabels[index(phase)] : "") + " " + between + " " +
              sample->site.shown(),
          sample->stack, "", "", sample->site};
}

// otelprof chooses the length of a window, so that says nothing about the job.
bool SlowStepDetector::judges(const Step& step) {
  return step.is_measured() && !step.recording.perturbed && step.begin.origin != Origin::Window;
}

std::optional<SlowStep> SlowStepDetector::check_again(Step& step, Nanos cost) const {
  const auto kinds = baselines_.find(step.name.text);
  // So few steps cannot show how time follows load.
  if (kinds == baselines_.end() || !kinds->second.contains(step.kind()) || Load::of(step)) {
    return std::nullopt;
  }
  const Baseline& baseline = kinds->second.at(step.kind());
  const bool is_outlier =
      baseline.extra_calls(step) <= 0 && baseline.finds_outlier(step, 2 * cost, slow_factor_);
  return is_outlier ? explain(step, baseline) : std::nullopt;
}

std::optional<SlowStep> SlowStepDetector::check(Step& step, Nanos cost) {
  if (!judges(step)) {
    return std::nullopt;
  }
  auto& kinds = entry_for(baselines_, step.name.text).second;
  const StepKind kind = step.kind();
  const auto steps_of = [](const auto& each) { return each.second.steps(); };
  // A server may load new models for as long as it runs.
  if (kind.model != 0 && kinds.size() >= kMaxKinds && !kinds.contains(kind)) {
    kinds.erase(std::ranges::min_element(kinds, {}, steps_of));
  }
  Baseline* own = kinds.size() < kMaxKinds || kinds.contains(kind) ? &kinds[kind] : nullptr;
  // Until a kind has a baseline, the commonest kind's serves. That says nothing of another model.
  const auto& [commonest, fallback] = *std::ranges::max_element(kinds, {}, steps_of);
  const bool is_other_model = std::tie(kind.model, kind.prefills, kind.decodes) !=
                              std::tie(commonest.model, commonest.prefills, commonest.decodes);
  const bool uses_own = own != nullptr && (own->ready() || is_other_model);
  const Baseline& unscaled = uses_own ? *own : fallback;
  std::optional<Load> load;
  if (unscaled.ready() && step.work_time() > kLeastExcess) {
    load = Load::of(step);
    if (!load && uses_own && unscaled.extra_calls(step) > 0) {
      load = Load::of_calls(step);
    }
  }
  const std::optional<Baseline> scaled = load ? std::optional(unscaled.scaled_to(step, *load)) : std::nullopt;
  const Baseline& baseline = scaled ? *scaled : unscaled;
  const Nanos allowed = uses_own || !baseline.ready() ? 0 : by_design(step, commonest, baseline);
  const bool is_slow = baseline.finds_slow(step, (2 * cost) + allowed, slow_factor_);
  auto slow = is_slow ? explain(step, baseline) : std::nullopt;
  if (own != nullptr) {
    own->add(step, cost, is_slow);
  }
  return slow;
}

std::optional<Nanos> SlowStepDetector::overdue_after(std::string_view name) const {
  const auto found = baselines_.find(name);
  if (found == baselines_.end()) {
    return std::nullopt;
  }
  // An open step's kind is not known yet.
  std::optional<Nanos> latest;
  for (const auto& [kind, baseline] : found->second) {
    if (baseline.ready()) {
      // Halfway from usual to slow, so that recording starts while the cause is still running.
      latest =
          std::max(latest.value_or(0), std::midpoint(baseline.usual(), baseline.slow_after(slow_factor_)));
    }
  }
  return latest;
}

}  // namespace otelprof
