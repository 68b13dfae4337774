#pragma once

#include <algorithm>

#include "model/step.h"

namespace otelprof {

// Estimates what observing a step cost the job, from a calibration of the callbacks on this machine.
class CostModel {
 public:
  // As measured on an H100, with CUPTI 13.0.
  static constexpr Nanos kTracedLaunch = 3 * kMicrosecond;

  explicit CostModel(double calibrated_nanos_per_op) : per_op_(kInJobFactor * calibrated_nanos_per_op) {}

  // What the step costs at any level.
  [[nodiscard]] Nanos fixed_cost(const Step& step) const {
    return static_cast<Nanos>(per_op_ * (kStepInOps + static_cast<double>(step.counts.ranges)));
  }

  [[nodiscard]] Nanos op_cost(const Step& step) const {
    const double ops =
        static_cast<double>(step.counts.ops) + (kDetailInOps * static_cast<double>(step.counts.details));
    const auto launches = static_cast<Nanos>(std::max(step.gpu.launches, step.gpu.launches_so_far));
    return static_cast<Nanos>(per_op_ * ops) + (kTracedLaunch * launches);
  }

 private:
  // In a job, an op also takes the dispatcher's slow path, with cold caches. This factor and the next two
  // costs, which are in units of one op, are rounded from the `recording` benchmark.
  static constexpr double kInJobFactor = 5;
  static constexpr double kStepInOps = 40;
  static constexpr double kDetailInOps = 2;

  double per_op_;
};

}  // namespace otelprof
