#pragma once

#include <vector>

#include "model/step.h"

namespace otelprof {

// How busy each device was, over the steps whose work was all recorded. Steps' work can overlap, and is
// still counted once.
class DeviceTotals {
 public:
  static constexpr size_t kMaxDevices = 16;

  struct Device {
    Nanos busy = 0;
    Nanos observed = 0;
    // Of the last step.
    std::vector<Interval> last_busy;
    Interval last_observed;
  };

  void add(const Step& step);
  void add_memory(const Step& step);

  // By device.
  SortedMap<Device> devices;
  SortedMap<DeviceMemory> memory;
};

}  // namespace otelprof
