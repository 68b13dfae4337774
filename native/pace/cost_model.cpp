#include "pace/cost_model.h"

#include <algorithm>
#include <cmath>
#include <utility>
#include <vector>

namespace otelprof {
namespace {

// In a job an op also takes the dispatcher's slow path, with cold caches. The benchmark's two models
// show 4.3 and 5.3.
constexpr double kInJobFactor = 5;
constexpr double kMaxInJobFactor = 10;
// Costs in units of one op, as the step benchmark shows them.
constexpr double kStepInOps = 40;
constexpr double kDeepOpInOps = 4;
// Assumed, not measured. What it lacks, the correction of the cost of an op makes up.
constexpr Nanos kTracedLaunch = 2 * kMicrosecond;

constexpr size_t kMinPairs = 16;
constexpr size_t kMaxPairs = 64;

Nanos launch_cost(const Step& step) {
  return kTracedLaunch * static_cast<Nanos>(std::max(step.launches, step.launches_so_far));
}

}  // namespace

CostModel::CostModel(double rehearsed_nanos_per_op)
    : rehearsed_(rehearsed_nanos_per_op), per_op_(kInJobFactor * rehearsed_nanos_per_op) {}

void CostModel::learn(const Step& step) {
  const bool unrecorded = step.ops_seen == 0 && !step.begin.first;
  const Nanos before = std::exchange(last_unrecorded_time_, unrecorded ? step.work_time() : 0);
  const bool same_name = std::exchange(last_name_, step.name.text) == step.name.text;
  if (before == 0 || !same_name || step.begin.plan.level != Level::Ops || step.ops_seen == 0 ||
      step.begin.origin == Origin::Window) {
    return;
  }
  if (measured_.size() == kMaxPairs) {
    measured_.pop_front();
  }
  measured_.push_back(static_cast<double>(step.work_time() - before - launch_cost(step)) /
                      static_cast<double>(step.ops_seen));
  if (measured_.size() < kMinPairs) {
    return;
  }
  std::vector<double> sorted(measured_.begin(), measured_.end());
  std::ranges::sort(sorted);
  const size_t count = sorted.size();
  const double median = sorted[count / 2];
  const double error = (sorted[3 * count / 4] - sorted[count / 4]) / std::sqrt(static_cast<double>(count));
  // Where the job's own noise hides the cost, the rehearsal stands.
  per_op_ = median > 4 * error ? std::clamp(median, rehearsed_, kMaxInJobFactor * rehearsed_)
                               : kInJobFactor * rehearsed_;
}

Nanos CostModel::fixed_cost(const Step& step) const {
  return static_cast<Nanos>(kInJobFactor * rehearsed_ * (kStepInOps + static_cast<double>(step.ranges_seen)));
}

Nanos CostModel::op_cost(const Step& step) const {
  const double weight = step.begin.plan.level == Level::Deep ? kDeepOpInOps : 1;
  return static_cast<Nanos>(per_op_ * weight * static_cast<double>(step.ops_seen)) + launch_cost(step);
}

}  // namespace otelprof
