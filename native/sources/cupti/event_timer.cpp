#include "sources/cupti/event_timer.h"

#include <algorithm>

#include "record/recorder.h"

namespace otelprof::cupti {

std::optional<int> EventTimer::record_boundary(StepId ends, StepId begins, bool awaited) {
  void* context = nullptr;
  int device = 0;
  if (driver_.cuCtxGetCurrent(&context) != kSuccess || context == nullptr ||
      driver_.cuCtxGetDevice(&device) != kSuccess) {
    return std::nullopt;
  }
  void* stream = probe_.current_stream(device);
  uint32_t capturing = 0;
  if (driver_.cuStreamIsCapturing(stream, &capturing) != kSuccess || capturing != 0) {
    return std::nullopt;
  }
  context_ = context_ != nullptr ? context_ : context;
  if (context == context_) {
    // While another thread captures a graph, a query in any other mode would spoil that.
    uint32_t mode = kRelaxedCapture;
    driver_.cuThreadExchangeStreamCaptureMode(&mode);
    read_passed();
    if (record(stream, {.ends = ends, .begins = begins, .recorded = monotonic_now()}) && awaited &&
        ends != 0) {
      Recorder::emit(DeviceEvent{.ends = ends});
    }
    driver_.cuThreadExchangeStreamCaptureMode(&mode);
  }
  return device;
}

// CUDA gives only the time between two events. An event cannot complete before it is recorded, and completes
// at once on an idle device. Those two facts tie the device's times to the host's clock.
void EventTimer::read_passed() {
  for (; read_ < recorded_ && driver_.cuEventQuery(slot(read_).handle) == kSuccess; ++read_) {
    DeviceEvent& event = slot(read_).event;
    event.passed = event.recorded;
    float milliseconds = 0;
    if (read_ != 0 &&
        driver_.cuEventElapsedTime(&milliseconds, slot(read_ - 1).handle, slot(read_).handle) == kSuccess) {
      const auto elapsed = static_cast<Nanos>(double{milliseconds} * kMillisecond);
      event.passed = std::clamp(slot(read_ - 1).event.passed + elapsed, event.recorded, monotonic_now());
    }
    Recorder::emit(event);
  }
}

bool EventTimer::record(void* stream, const DeviceEvent& event) {
  // The last one read stays, to be measured from.
  if (recorded_ - read_ + 1 >= slots_.size()) {
    return false;
  }
  Slot& next = slot(recorded_);
  if ((next.handle == nullptr && driver_.cuEventCreate(&next.handle, 0) != kSuccess) ||
      driver_.cuEventRecord(next.handle, stream) != kSuccess) {
    return false;
  }
  next.event = event;
  ++recorded_;
  return true;
}

}  // namespace otelprof::cupti
