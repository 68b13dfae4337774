// Times the device's side of steps with CUDA events, which needs no CUPTI. An event is recorded on the job's
// stream at a step boundary, and read at a later one once the device has passed it. Nothing here waits for
// the device. One thread at a time calls in.
#pragma once

#include <array>
#include <optional>

#include "record/events.h"
#include "sources/cupti/library.h"

namespace otelprof::cupti {

class EventTimer {
 public:
  EventTimer(const Driver& driver, const OtelprofProbe& probe) : driver_(driver), probe_(probe) {}

  // Gives the thread's device, unless it has none or is capturing a graph. If `awaited`, the step that ends
  // here is told to wait for this event.
  std::optional<int> record_boundary(StepId ends, StepId begins, bool awaited);

 private:
  struct Slot {
    void* handle;
    DeviceEvent event;
  };

  void read_passed();
  bool record(void* stream, const DeviceEvent& event);
  Slot& slot(uint64_t number) { return slots_[number % slots_.size()]; }

  Driver driver_;
  const OtelprofProbe& probe_;
  // Events of different contexts cannot be compared, so only the first is timed.
  static inline void* context_ = nullptr;
  // Each session uses the last one's events. None is destroyed, since its context may be gone by then.
  static inline std::array<Slot, 32> slots_{};
  uint64_t recorded_ = 0;
  uint64_t read_ = 0;
};

}  // namespace otelprof::cupti
