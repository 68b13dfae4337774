#include "sources/cupti/event_timer.h"

#include <algorithm>
#include <cstdlib>
#include <utility>

#include "record/recorder.h"

namespace otelprof::cupti {
namespace {

// The device's clock is taken to be this much slower than it says, so that drift never looks like a queue.
constexpr double kDrift = 1e-4;

// Of the calling thread: how deep it is in calls of torch.distributed, and the event before the outermost.
constinit thread_local int collective_calls = 0;
constinit thread_local std::optional<uint64_t> before_call;

bool has_one_hardware_queue() {
  const char* queues = std::getenv("CUDA_DEVICE_MAX_CONNECTIONS");  // NOLINT(concurrency-mt-unsafe)
  return queues != nullptr && std::string_view(queues) == "1";
}

}  // namespace

EventTimer::EventTimer(const Driver& driver, const OtelprofProbe& probe)
    : driver_(driver), probe_(probe), records_edges_(!has_one_hardware_queue()) {}

bool EventTimer::Allowance::take() {
  const Nanos now = monotonic_now();
  const Nanos next = std::max(used_until, now - (burst * period)) + period;
  used_until = next <= now ? next : used_until;
  return next <= now;
}

bool EventTimer::record_boundary(StepId ends, StepId begins) {
  thread_ = pthread_self();
  return record({.ends = ends, .begins = begins}) != Outcome::Capturing;
}

void EventTimer::record_edge(Edge edge) {
  // A backward pass runs on autograd's threads. What other threads do is not the step's.
  const bool is_own_thread = thread_ && pthread_equal(*thread_, pthread_self()) != 0;
  const bool was_in_call = collective_calls != 0;
  collective_calls += edge == Edge::BlockingCallBegins || edge == Edge::AsyncCallBegins ? 1 : 0;
  collective_calls -= edge == Edge::CallEnds && was_in_call ? 1 : 0;
  if (edge >= Edge::CollectiveLaunched) {
    const bool is_outermost = edge == Edge::CallEnds ? collective_calls == 0 : !was_in_call;
    if (is_outermost && (is_own_thread || in_backward_ || before_call)) {
      record_collective(edge);
    }
  } else if (edge == Edge::BackwardEnds && std::exchange(in_backward_, false)) {
    usual_launches_ = launches_ != 0 ? std::exchange(launches_, 0) : usual_launches_;
    if (wait_begins_ == recorded_.load()) {
      record({.waits_for_ranks = true});
    } else {
      record_phase_edge();
    }
  } else if (is_own_thread && !in_backward_) {
    record_own_edge(edge);
  }
}

void EventTimer::record_own_edge(Edge edge) {
  if (edge == Edge::Skipped) {
    has_skipped_edges_ = has_run_model_ = true;
    return;
  }
  const bool is_model = edge == Edge::ModelIsStep || edge == Edge::ModelCalled;
  if (is_model) {
    follow_current_stream();
  }
  if (edge != Edge::ModelIsStep) {
    record_phase_edge();
  }
  in_backward_ = edge == Edge::BackwardBegins;
  has_run_model_ = has_run_model_ || is_model || in_backward_;
}

void EventTimer::record_phase_edge() {
  if (records_edges_ && phase_edges_.take()) {
    record({});
  } else {
    has_skipped_edges_ = true;
  }
}

// The stream waits for a collective in the call that waits for it. DDP makes no such call, and has the stream
// wait at the end of the backward pass, so there the time after the last launch is the wait. A collective on
// another stream, or one that is only launched, overlaps the work and gets no event.
void EventTimer::record_collective(Edge edge) {
  if (edge == Edge::CallEnds) {
    if (const std::optional<uint64_t> before = std::exchange(before_call, std::nullopt)) {
      record({.waits_for_ranks = *before == recorded_});
    }
    return;
  }
  const bool is_launch = edge == Edge::CollectiveLaunched;
  if (!records_edges_ || edge == Edge::AsyncCallBegins || (is_launch && !in_backward_) ||
      !is_on_timed_stream()) {
    return;
  }
  const bool may_wait = !is_launch || ++launches_ >= usual_launches_;
  if (may_wait && collectives_.take() && record({}) == Outcome::Recorded) {
    (is_launch ? wait_begins_ : before_call) = recorded_;
  }
}

void EventTimer::follow_current_stream() {
  if (const int device = chosen().number; device >= 0) {
    const OtelprofStream stream = probe_.current_stream(device);
    followed_ =
        stream.is_known && stream.is_torchs ? std::optional(std::pair(device, stream.handle)) : std::nullopt;
  }
}

bool EventTimer::is_on_timed_stream() const {
  return last_place_.first >= 0 && probe_.current_stream(last_place_.first).handle == last_place_.second;
}

// A device that holds memory has its primary context already, so this makes none.
EventTimer::Device* EventTimer::device_numbered(int number) {
  std::atomic<Device*>& known = devices_[static_cast<size_t>(number)];
  if (void* context = nullptr;
      known == nullptr && driver_.cuDevicePrimaryCtxRetain(&context, number) == kSuccess) {
    known = new Device{context};
  }
  return known;
}

EventTimer::Outcome EventTimer::record(DeviceEvent event) {
  const TimedDevice chosen = chosen_;
  Device* device = chosen.number >= 0 ? device_numbered(chosen.number) : nullptr;
  void* current = nullptr;
  if (device == nullptr || driver_.cuCtxGetCurrent(&current) != kSuccess ||
      (current != device->context && driver_.cuCtxSetCurrent(device->context) != kSuccess)) {
    return Outcome::Skipped;
  }
  event.device = chosen.number;
  event.is_one_of_several = chosen.is_one_of_several;
  const Outcome outcome = record_in_context(event, *device);
  if (current != device->context) {
    driver_.cuCtxSetCurrent(current);
  }
  if (outcome != Outcome::Recorded) {
    last_place_ = {-1, nullptr};
  }
  return outcome;
}

EventTimer::Outcome EventTimer::record_in_context(DeviceEvent event, Device& device) {
  const OtelprofStream current = probe_.current_stream(event.device);
  const bool follows = followed_ && followed_->first == event.device;
  void* stream = follows ? followed_->second : current.handle;
  const auto is_capturing = [this](void* each) {
    uint32_t status = 0;
    return driver_.cuStreamIsCapturing(each, &status) != kSuccess || status != 0;
  };
  if (!current.is_known) {
    return Outcome::Skipped;
  }
  if (is_capturing(current.handle) || (stream != current.handle && is_capturing(stream))) {
    return Outcome::Capturing;
  }
  void*& handle = device.events[recorded_ % kSlots];
  event.recorded = monotonic_now();
  // The last one read stays, to be measured from.
  if (recorded_ - read_ + 1 >= kSlots ||
      (handle == nullptr && driver_.cuEventCreate(&handle, 0) != kSuccess) ||
      driver_.cuEventRecord(handle, stream) != kSuccess) {
    ++dropped_;
    return Outcome::Skipped;
  }
  const std::pair<int, void*> place{event.device, stream};
  event.follows_last = std::exchange(last_place_, place) == place;
  event.spans_phases = std::exchange(has_skipped_edges_, false);
  event.follows_model = std::exchange(has_run_model_, false);
  slots_[recorded_ % kSlots] = {handle, event};
  if (event.ends != 0) {
    Recorder::emit(DeviceEvent{.ends = event.ends});
  }
  ++recorded_;
  return Outcome::Recorded;
}

// CUDA gives only the time between two events. An event cannot complete before it is recorded, and completes
// at once on an idle device. Those two facts tie the device's times to the host's clock.
void EventTimer::read_passed() {
  for (int current = -1; read_ < recorded_; ++read_) {
    auto& [handle, event] = slots_[read_ % kSlots];
    const Slot& last = slots_[(read_ + kSlots - 1) % kSlots];
    if (std::exchange(current, event.device) != event.device) {
      driver_.cuCtxSetCurrent(devices_[static_cast<size_t>(current)].load()->context);
    }
    const Nanos asked_at = monotonic_now();
    const bool has_last = read_ != 0 && last.event.device == event.device;
    float milliseconds = 0;
    const Result result = has_last ? driver_.cuEventElapsedTime(&milliseconds, last.handle, handle)
                                   : driver_.cuEventQuery(handle);
    if (result == kNotReady) {
      pending_at_ = asked_at;
      return;
    }
    const Nanos earliest = std::max(event.recorded, std::exchange(pending_at_, 0));
    const auto elapsed = static_cast<Nanos>(double{milliseconds} * kMillisecond * (1 - kDrift));
    const bool is_measured = has_last && result == kSuccess;
    event.passed =
        is_measured ? std::clamp(last.event.passed + elapsed, earliest, monotonic_now()) : earliest;
    event.since = event.passed - std::max<Nanos>(elapsed, 0);
    event.follows_last = event.follows_last && is_measured;
    Recorder::emit(event);
  }
}

}  // namespace otelprof::cupti
