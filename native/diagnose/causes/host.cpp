// The step's thread had work to do, and was kept from it.
#include <algorithm>
#include <initializer_list>

#include "base/units.h"
#include "diagnose/causes.h"
#include "model/stacks.h"

namespace otelprof::causes {
namespace {

// A crowded host also stretches a delay that has another cause. So its waits are blamed only if the step
// would not have been slow without them, or if they are three quarters of its extra time. Then only the
// longest is blamed.
Excess kept_waiting(const Step& step, const Baseline& baseline, HostWait reason, const std::string& before,
                    const std::string& after) {
  Nanos all = 0;
  Nanos longest = 0;
  for (size_t each = 0; each < kHostWaitLabels.size(); ++each) {
    const Nanos excess = baseline.excess(step, HostWait(each));
    all += excess;
    longest = std::max(longest, excess);
  }
  const Nanos excess = step.work_time() - baseline.usual();
  const bool is_decisive = 5 * all >= excess && (excess - all <= std::max(baseline.usual(), kLeastExcess) ||
                                                 4 * all >= 3 * excess);
  const bool is_longest = baseline.excess(step, reason) == longest;
  return {.time = is_decisive && is_longest ? excess : 0,
          .text = before + format_duration(std::min(step.evidence.host[reason], step.work_time())) + after,
          .detail = kHostWaitLabels[index(reason)]};
}

// A hypervisor or a neighbour that slows the core shows in no counter. The optimizer's work does not depend
// on the batch, so if it slowed as much as the model's, the core was slower.
Excess slowed_alike(const Step& step, const Baseline& baseline) {
  double least = 1e9;
  double most = 0;
  Nanos excess = 0;
  for (const Phase phase : {Phase::Forward, Phase::Backward, Phase::Optimizer}) {
    const double factor = static_cast<double>(step.time_in(phase)) /
                          static_cast<double>(std::max(baseline.usual(phase), kMillisecond / 10));
    least = std::min(least, factor);
    most = std::max(most, factor);
    excess += baseline.excess(step, phase);
  }
  const bool was_running = 2 * step.evidence.host.cpu > step.work_time();
  return {was_running && least > 1.4 && most < 2.5 * least ? excess : 0,
          "forward, backward and optimizer all slowed alike, so the core itself was slower"};
}

}  // namespace

const Cause kPaused{"paused", [](const Step& step, const Baseline& baseline) {
                      return kept_waiting(step, baseline, HostWait::Paused,
                                          "the whole process did not run for ", "");
                    }};

const Cause kCpu{"cpu", [](const Step& step, const Baseline& baseline) {
                   const Excess quota = kept_waiting(step, baseline, HostWait::Quota, "was held back for ",
                                                     " by its CPU quota");
                   const Excess core = kept_waiting(step, baseline, HostWait::Core, "waited ", " for a core");
                   return std::ranges::max({quota, core, slowed_alike(step, baseline)}, {}, &Excess::time);
                 }};

const Cause kMemory{
    "memory", [](const Step& step, const Baseline& baseline) {
      if (step.gpu.allocator_retries > baseline.usual_allocator_retries()) {
        return Excess{.time = step.gpu.in_allocator,
                      .text = "the GPU's allocator found no room, and took " +
                              format_duration(step.gpu.in_allocator) + " to empty its cache and try again",
                      .detail = "allocator"};
      }
      return kept_waiting(step, baseline, HostWait::Paging, "waited ", " for pages to be read from disk");
    }};

const Cause kGil{"gil", [](const Step& step, const Baseline& baseline) {
                   const StackSample* holder = step.evidence.longest_sample(true);
                   Excess excess = kept_waiting(step, baseline, HostWait::Gil, "waited ", " for the GIL");
                   if (holder != nullptr) {
                     excess.text += ", which thread " + holder->thread + " held at " + holder->site.shown();
                     excess.site = holder->site;
                     excess.stack = holder->stack;
                   }
                   return excess;
                 }};

}  // namespace otelprof::causes
