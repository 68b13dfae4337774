// Where stack samples have found the job.
#pragma once

#include <string>

#include "model/step.h"

namespace otelprof {

struct SampledLine {
  SampledLine() = default;
  SampledLine(const StackSample& sample, const Step& step)
      : site(sample.site),
        inner(sample.inner),
        thread(sample.thread),
        phase(sample.phase),
        // Where no call of a model is seen, any line could be the model.
        in_model(sample.in_model || (step.evidence.input.calls == 0 && sample.phase == Phase::Other)),
        time(sample.time) {}

  void operator+=(const SampledLine& other) { time += other.time; }
  [[nodiscard]] std::string key() const {
    return site + static_cast<char>(phase) + (in_model ? "+" : "-") + thread;
  }

  // See `StackSample`.
  std::string site;
  std::string inner;
  std::string thread;
  Phase phase = Phase::Other;
  bool in_model = false;
  Nanos time = 0;
};

// A site without its line, as in `train.py in main`.
inline std::string function_of(const std::string& site) {
  const size_t in = site.rfind(" in ");
  return in != std::string::npos ? site.substr(0, site.rfind(':', in)) + site.substr(in) : site;
}

}  // namespace otelprof
