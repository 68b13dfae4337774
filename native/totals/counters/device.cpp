#include <numeric>

#include "totals/counters.h"

namespace otelprof::counters {

const StepCounter kAllocatorRetries{
    "allocator_retries", "otelprof_gpu_allocator_retries_total",
    "Times that the GPU's allocator emptied its cache to find room, after start-up.", [](const Step& step) {
      return step.gpu.memory.empty() || step.begin.first ? std::nullopt
                                                         : std::optional(step.gpu.allocator_retries);
    }};

const StepCounter kHostBoundTime{
    "host_bound_ns", "otelprof_gpu_host_bound_seconds_total", "Time in steps for which the device was idle.",
    [](const Step& step) {
      const DeviceTiming& timing = step.gpu.timing;
      return !timing.paces_step || step.begin.first || step.paused_time() != 0
                 ? std::nullopt
                 : std::optional<uint64_t>(std::reduce(timing.idle.begin(), timing.idle.end()));
    }};

}  // namespace otelprof::counters
