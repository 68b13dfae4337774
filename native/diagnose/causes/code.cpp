#include "diagnose/causes.h"

namespace otelprof::causes {

const Cause kOp{"op", [](const Step& step, const Baseline& baseline) {
                  // An op that began before recording did shows only in the stack samples.
                  const Excess recorded = baseline.ops().largest_excess(step.ops);
                  // An autograd node's time includes that of the hooks which it runs.
                  const StackSample* sample = step.evidence.longest_sample();
                  if (sample != nullptr && sample->phase == Phase::Backward && !sample->in_model &&
                      accounts_for(kCode.find(step, baseline), step, baseline)) {
                    return Excess{};
                  }
                  return accounts_for(recorded, step, baseline)
                             ? recorded
                             : sampled_excess(step, baseline, Sampled::Op, "spent", "in an op called at");
                }};

const Cause kCode{"code", [](const Step& step, const Baseline& baseline) {
                    return sampled_excess(step, baseline, Sampled::Python, "spent", "at");
                  }};

// It accounts for any step, so it comes last.
const Cause kUnknown{"unknown", [](const Step& step, const Baseline& /*baseline*/) {
                       return Excess{step.work_time(),
                                     "no one phase, op or line accounts for the difference"};
                     }};

}  // namespace otelprof::causes
