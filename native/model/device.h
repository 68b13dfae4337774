// The device's side of a step: kernels, copies and sets, whichever source they come from.
#pragma once

#include <array>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "model/names.h"

namespace otelprof {

struct Interval {
  Nanos start = 0;
  Nanos end = 0;
};

using Extent = std::array<int64_t, 3>;

// A kernel, a copy or a set. Figures that are not known are -1.
struct DeviceWork {
  Kind kind = Kind::Kernel;
  bool launched = true;
  Nanos start = 0;
  Nanos end = 0;
  // Whole, valid UTF-8, and alive for as long as the step.
  std::string_view name;
  const char* device_type = "cuda";
  int64_t device = -1;
  int64_t stream = -1;
  Extent grid{-1};
  Extent block{-1};
  int64_t registers = -1;
  int64_t shared_bytes = -1;
  int64_t bytes = -1;
};

// A call that starts work on a device.
struct Launch {
  uint32_t correlation = 0;
  // As in `ThreadSeen`.
  uint32_t handle = 0;
  Nanos time = 0;
};

struct LaunchedWork {
  DeviceWork work;
  uint32_t correlation = 0;
  // The work ran, but its record has no valid times.
  bool lost = false;
};

struct DeviceUse {
  const char* type = nullptr;
  std::vector<Interval> compute;
  std::vector<Interval> collectives;
  // The union of both, once the step has all its work.
  std::vector<Interval> busy;
};

// How much of a step's work on devices was recorded.
enum class Capture : uint8_t { None, Partial, Whole };

// What CUDA events on the job's stream say about a step.
struct DeviceTiming {
  // The step whose end event ends this one. That is another step once the two have been merged.
  StepId ends_with = 0;
  // When the device reached the step's start and end, or 0.
  Nanos start = 0;
  Nanos end = 0;
  bool awaited = false;
  // The part of the step in which the device is known to have been behind its host.
  Nanos behind = 0;
  Nanos behind_until = 0;
};

struct DeviceActivity {
  void add(const DeviceMemory& reading);
  // Of the busiest device.
  [[nodiscard]] Nanos busy_time() const;

  OpTotals kernels;
  std::map<int64_t, DeviceUse> devices;
  std::vector<DeviceMemory> memory;
  DeviceTiming timing;
  Capture capture = Capture::None;
  // Set if the devices were observed between steps too, as they are in a profile: since when.
  std::optional<Nanos> captured_since;
  uint64_t launches = 0;
  // Reported while the step was still open.
  uint64_t launches_so_far = 0;
};

// `void at::native::reduce_kernel<512, 1>(…)` as `reduce_kernel`.
std::string short_kernel_name(std::string_view name);
std::string demangled(const char* name);

// The union of the intervals: sorted, and with no overlap.
std::vector<Interval> united(std::vector<Interval> intervals);
Nanos length_of(const std::vector<Interval>& united);

}  // namespace otelprof
