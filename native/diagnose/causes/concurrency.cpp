#include <algorithm>

#include "diagnose/causes.h"

namespace otelprof::causes {

const Cause kConcurrency{
    "concurrency",
    [](const Step& step, const Baseline& baseline) {
      const double factor = step.in_flight() / baseline.usual_in_flight();
      if (factor < 1.25) {
        return Excess{};
      }
      // Requests that wait on something else pile up too. Then they are not waiting for each other.
      Excess kept_waiting;
      for (const HostWait reason : {HostWait::Core, HostWait::Quota, HostWait::Gil}) {
        kept_waiting.time += step.evidence.host[reason] - baseline.usual(reason);
      }
      if (accounts_for(kCode.find(step, baseline), step, baseline) &&
          !accounts_for(kOp.find(step, baseline), step, baseline) &&
          !accounts_for(kept_waiting, step, baseline)) {
        return Excess{};
      }
      Nanos time = step.work_time() - baseline.usual();
      for (const Phase phase : kWaitPhases) {
        time -= std::max<Nanos>(baseline.excess(step, phase), 0);
      }
      // Sharing costs more than taking turns would, in caches and in switches.
      const double at_most = std::min(((1.5 * factor) - 1) * static_cast<double>(baseline.usual()), 1e18);
      return Excess{std::min(time, static_cast<Nanos>(at_most)),
                    std::to_string(step.concurrency.most) + " requests ran at once, against a usual " +
                        std::to_string(std::lround(baseline.usual_in_flight()))};
    },
    true};

}  // namespace otelprof::causes
