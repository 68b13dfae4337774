#include "totals/device_totals.h"

#include <algorithm>
#include <utility>

#include "model/inputs.h"

namespace otelprof {
namespace {

Nanos added_to(std::vector<Interval> earlier, const std::vector<Interval>& later) {
  const Nanos before = length_of(earlier);
  earlier.insert(earlier.end(), later.begin(), later.end());
  return length_of(united(std::move(earlier))) - before;
}

}  // namespace

void DeviceTotals::add(const Step& step) {
  for (const auto& [number, use] : step.gpu.devices) {
    Device& device =
        entry_for(devices, device_name({use.type, static_cast<int32_t>(number)}), kMaxDevices).second;
    // A device runs behind its host, so its share of the step starts with the step's first work.
    const Nanos start = use.busy.front().start;
    const bool follows_on =
        step.gpu.captured_since.value_or(INT64_MAX) < step.root().start && device.last_observed.end != 0;
    const Interval observed{follows_on ? std::min(start, device.last_observed.end) : start,
                            std::max(use.busy.back().end, start + step.root().duration())};
    device.busy += added_to(std::exchange(device.last_busy, use.busy), use.busy);
    device.observed += added_to({std::exchange(device.last_observed, observed)}, {observed});
  }
  for (auto& [name, device] : devices) {
    device.observed += step.gpu.devices.empty() && !step.gpu.captured_since ? step.root().duration() : 0;
  }
}

void DeviceTotals::add_memory(const Step& step) {
  for (const DeviceMemory& reading : step.gpu.memory) {
    DeviceMemory& known = entry_for(memory, device_name(reading.device), kMaxDevices).second;
    const uint64_t peak = reading.tracks_peak ? reading.peak : std::max(known.peak, reading.peak);
    known = reading;
    known.peak = peak;
  }
}

}  // namespace otelprof
