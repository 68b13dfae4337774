#include "diagnose/causes.h"

namespace otelprof::causes {

const Cause kGpu{
    "gpu", "Look for an oversized input to that kernel, or another process on the same GPU.",
    [](const Step& step, const Baseline& baseline) {
      // A host runs ahead of its device, so it often waits for a slow kernel only in the next step.
      Excess spillover = baseline.spillover();
      spillover.text += ", in work that the step before had launched";
      // Without all the kernels, waiting inside NCCL looks like any other wait for the device.
      const bool may_be_nccl =
          step.evidence.last_collective.starts_with("nccl") && step.gpu.capture != Capture::Whole;
      const Excess lag{step.gpu.timing.behind - baseline.usual_device_lag(),
                       "waited " + format_duration(step.gpu.timing.behind) + " for the GPU" +
                           (may_be_nccl ? ", or through it for other ranks" : "")};
      for (const Excess& excess : {baseline.kernels().largest_excess(step.gpu.kernels), spillover, lag}) {
        if (accounts_for(excess, step, baseline)) {
          return excess;
        }
      }
      return sampled_excess(step, baseline, Sampled::Synchronize, "waited", "for the GPU at");
    }};

}  // namespace otelprof::causes
