#include "totals/device_totals.h"

#include <algorithm>
#include <utility>

#include "model/inputs.h"

namespace otelprof {
namespace {

// A live device may be busy with unrecorded work until it reaches the step's first event.
Nanos first_observed(const Step& step, const DeviceUse& use) {
  const Nanos first = use.busy.empty() ? step.root().start : use.busy.front().start;
  const bool is_known = step.gpu.profile || step.gpu.timing.start != 0;
  return is_known
             ? std::min(first, std::max({step.root().start, step.gpu.timing.start, step.gpu.captured_from}))
             : first;
}

}  // namespace

Nanos Coverage::add(const std::vector<Interval>& intervals, Nanos horizon) {
  recent.erase(recent.begin(), std::ranges::lower_bound(recent, horizon, {}, &Interval::end));
  const Nanos before = length_of(recent);
  recent = united(std::move(recent), intervals);
  const Nanos added = length_of(recent) - before;
  length += added;
  return added;
}

bool DeviceTotals::Device::Stretch::goes_on_with(const Step& step) const {
  return last_step != 0 &&
         (step.gpu.profile ? step.gpu.profile->start == profile_start && step.begin.id > last_step
                           : step.root().start <= host_end || step.begin.id == last_step + 1);
}

void DeviceTotals::Device::add(const Step& step, const DeviceUse& use) {
  const Node& root = step.root();
  const std::optional<Interval>& profile = step.gpu.profile;
  if (!stretch.goes_on_with(step)) {
    const Nanos first = first_observed(step, use);
    stretch = {.profile_start = profile ? profile->start : 0, .host_end = first, .observed_until = first};
  }
  // A profile goes on for a while after the job's last work, and its last step can hold the profiler's own
  // stop.
  const bool is_cut = profile && (step.begin.origin == Origin::Window ||
                                  (root.end - profile->end) / 100 > profile->end - profile->start);
  const Nanos host_end =
      std::max({is_cut ? std::min(root.end, profile->end) : root.end, use.last_launch, stretch.host_end});
  const Nanos until =
      std::max({host_end, stretch.observed_until, use.busy.empty() ? 0 : use.busy.back().end});
  if (!use.busy.empty()) {
    const Interval known = stretch.work.value_or(Interval{use.busy.front().start, use.busy.front().start});
    const Interval now{std::min(known.start, use.busy.front().start),
                       std::max(known.end, use.busy.back().end)};
    span += (now.end - now.start) - (known.end - known.start);
    stretch.work = now;
  }

  const Nanos horizon = std::min(root.start, stretch.host_end);
  const Nanos busy_time = busy.add(use.busy, horizon);
  const Nanos exposed =
      either.add(united(use.kernels, use.collectives), horizon) - compute.add(use.kernels, horizon);
  communication.add(use.collectives, horizon);
  observed += until - stretch.observed_until;

  // A server that waits for requests is not keeping its device waiting.
  const Nanos from = profile ? stretch.host_end : std::max(stretch.host_end, root.start);
  if ((!step.begin.first || step.begin.remainder) && step.paused_time() == 0) {
    waits.time += until - std::clamp(from, stretch.observed_until, until);
    waits.busy += busy_time;
    waits.exposed += exposed;
    for (const Interval& each : uncovered(use.collectives, compute.recent)) {
      waits.longest_exposed.offer({each});
    }
    waits.add(step, number, uncovered({{from, host_end}}, busy.recent));
    waits.steps -= step.begin.remainder ? 1 : 0;
  }
  stretch.last_step = step.begin.id;
  stretch.host_end = host_end;
  stretch.observed_until = until;
}

void DeviceTotals::add(const Step& step) {
  for (const auto& [number, use] : step.gpu.devices) {
    entry_for(devices, device_name({use.type, static_cast<int32_t>(number)}), kMaxDevices).second.number =
        number;
  }
  for (auto& [name, device] : devices) {
    if (const auto use = step.gpu.devices.find(device.number); use != step.gpu.devices.end()) {
      device.add(step, use->second);
    } else if (!step.gpu.profile || device.stretch.goes_on_with(step)) {
      device.add(step, {});
    }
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
