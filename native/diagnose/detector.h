#pragma once

#include <optional>

#include "diagnose/baseline.h"

namespace otelprof {

// Says whether a step was slow, and why. It reads no clock, so tests can give it made-up steps.
class SlowStepDetector {
 public:
  explicit SlowStepDetector(double slow_factor) : slow_factor_(slow_factor) {}

  // Also adds the step to its baseline, and gives a slow step's samples their usual times. `cost` is what
  // recording added to it.
  std::optional<SlowStep> check(Step& step, Nanos cost);
  static bool judges(const Step& step);
  // For a step that was checked before there was a baseline.
  std::optional<SlowStep> check_again(Step& step, Nanos cost) const;
  // How long a step may run before it is overdue. Empty until its name has a baseline.
  [[nodiscard]] std::optional<Nanos> overdue_after(std::string_view name) const;

 private:
  double slow_factor_;
  SortedMap<std::map<StepKind, Baseline>> baselines_;
};

}  // namespace otelprof
