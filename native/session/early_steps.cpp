#include "session/early_steps.h"

#include <utility>

#include "session/rows.h"

namespace otelprof {
namespace {

// By then, two long steps no longer widen the spread by which they are judged.
constexpr size_t kStepsToJudgeBy = 3 * Baseline::kMinSteps;

Step without_names(Step& step) {
  Tree tree = std::exchange(step.tree, Tree{.nodes = {step.root()}});
  Step copy = step;
  step.tree = std::move(tree);
  copy.ops.clear();
  copy.folded_ops.clear();
  copy.gpu.kernels.clear();
  copy.gpu.devices.clear();
  copy.memory = {};
  return copy;
}

}  // namespace

void EarlySteps::add(Step& step, const std::string& row, Nanos cost, const SlowStepDetector& detector,
                     StepTotals& totals, const Listener& listener) {
  OfName& own = entry_for(by_name_, step.name.text, Totals::kMaxStepNames).second;
  if (own.seen > kStepsToJudgeBy || !SlowStepDetector::judges(step)) {
    return;
  }
  if (own.seen < Baseline::kMinSteps && !step.outcome.slow) {
    own.steps.push_back({without_names(step), cost, row, own.seen});
  }
  ++own.seen;
  own.steps.remove_if([&](Early& early) {
    const std::optional<SlowStep> slow = detector.check_again(early.step, early.cost);
    if (!slow) {
      return own.seen > kStepsToJudgeBy;
    }
    // Long steps that no usual one has come before are still warming up.
    const bool warms_up = early.place == own.warming_up;
    own.warming_up += warms_up ? 1 : 0;
    listener.replace_row(
        replacement_of(early.row, warms_up ? "warm_up" : slow->cause, early.step.work_time() - slow->usual));
    if (!warms_up) {
      early.step.outcome.slow = slow;
      totals.add_slow(early.step);
      listener.report_slow(early.step);
    }
    return true;
  });
}

}  // namespace otelprof
