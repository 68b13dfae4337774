// The phases that are causes themselves. Only the one furthest over its usual time can be blamed.
#include <algorithm>

#include "diagnose/causes.h"

namespace otelprof::causes {

namespace {

template <Phase kPhase>
Excess waited(const Step& step, const Baseline& baseline, const std::string& before,
              const std::string& after) {
  const auto excess = [&](Phase phase) { return baseline.excess(step, phase); };
  return {std::ranges::max(kWaitPhases, {}, excess) == kPhase ? excess(kPhase) : 0,
          before + format_duration(step.time_in(kPhase)) + after};
}

}  // namespace

const Cause kData{
    "data", "Give the DataLoader more workers (num_workers, prefetch_factor), or find the slow samples.",
    [](const Step& step, const Baseline& baseline) {
      Excess excess = waited<Phase::Data>(step, baseline, "waited ", " for the DataLoader");
      if (const std::optional<int> workers = step.evidence.epoch_workers) {
        excess.text += *workers != 0 ? " to start its workers for a new epoch" : " at the start of an epoch";
        excess.advice = *workers != 0 ? "Give the DataLoader persistent_workers=True."
                                      : "Prepare the next epoch's data ahead of time, or make epochs longer.";
      }
      return excess;
    }};

const Cause kGc{"gc", "Call gc.freeze() after set-up, or collect by hand on the same step on every rank.",
                [](const Step& step, const Baseline& baseline) {
                  return waited<Phase::Gc>(step, baseline, "Python's garbage collector ran for ", "");
                }};

const Cause kCompile{"compile",
                     "Keep input shapes fixed or mark them dynamic; TORCH_LOGS=recompiles lists each reason.",
                     [](const Step& step, const Baseline& baseline) {
                       const std::string& reason = step.evidence.compile_reason;
                       return waited<Phase::Compile>(step, baseline, "torch.compile ran for ",
                                                     reason.empty() ? "" : ", because " + reason);
                     }};

const Cause kCollective{
    "collective", "Look at the same step on the rank that waited least, and then at the network.",
    [](const Step& step, const Baseline& baseline) {
      return waited<Phase::Collective>(step, baseline, "waited ",
                                       " for other ranks in " + step.evidence.last_collective);
    },
    true};

}  // namespace otelprof::causes
