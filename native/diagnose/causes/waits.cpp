// The phases that are causes themselves. Only the one furthest over its usual time can be blamed.
#include <algorithm>

#include "diagnose/causes.h"
#include "model/stacks.h"

namespace otelprof::causes {

namespace {

template <Phase kPhase>
Excess waited(const Step& step, const Baseline& baseline, const std::string& before,
              const std::string& after) {
  const auto excess = [&](Phase phase) { return baseline.excess(step, phase); };
  return {std::ranges::max(kWaitPhases, {}, excess) == kPhase ? excess(kPhase) : 0,
          before + format_duration(step.time_in(kPhase)) + after};
}

// The line at which samples found the loader's workers most often, or null.
const Site* busiest_line_of_workers(const std::vector<WorkerSample>& samples) {
  const auto busiest = std::ranges::max_element(samples, {}, [&](const WorkerSample& sample) {
    return std::ranges::count(samples, sample.site, &WorkerSample::site);
  });
  return busiest != samples.end() ? &busiest->site : nullptr;
}

}  // namespace

const Cause kData{
    "data", [](const Step& step, const Baseline& baseline) {
      Excess excess = waited<Phase::Data>(step, baseline, "waited ", " for the DataLoader");
      if (const std::optional<int> workers = step.evidence.epoch_workers) {
        excess.text += *workers != 0 ? " to start its workers for a new epoch" : " at the start of an epoch";
        excess.detail = *workers != 0 ? "new_workers" : "new_epoch";
      }
      const StackSample* sample = step.evidence.longest_sample();
      const Site* in_worker = busiest_line_of_workers(step.evidence.worker_samples);
      if (in_worker != nullptr && excess.detail.empty()) {
        excess.text += ", whose workers were at " + in_worker->shown();
        excess.site = *in_worker;
      } else if (sample != nullptr && sample->phase == Phase::Data && 2 * sample->time > excess.time) {
        excess.text += ", at " + sample->site.shown();
        excess.site = sample->site;
      }
      return excess;
    }};

const Cause kGc{"gc", [](const Step& step, const Baseline& baseline) {
                  return waited<Phase::Gc>(step, baseline, "Python's garbage collector ran for ", "");
                }};

const Cause kCompile{"compile", [](const Step& step, const Baseline& baseline) {
                       const std::string& reason = step.evidence.compile_reason;
                       return waited<Phase::Compile>(step, baseline, "torch.compile ran for ",
                                                     reason.empty() ? "" : ", because " + reason);
                     }};

const Cause kCollective{"collective",
                        [](const Step& step, const Baseline& baseline) {
                          return waited<Phase::Collective>(
                              step, baseline, "waited ",
                              " for other ranks in " + step.evidence.last_collective);
                        },
                        true};

}  // namespace otelprof::causes
