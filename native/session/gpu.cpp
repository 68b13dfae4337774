#include "session/gpu.h"

#include <unistd.h>

#include <cstdlib>
#include <string_view>
#include <utility>

#include "assemble/device_join.h"
#include "base/threads.h"
#include "record/recorder.h"

namespace otelprof {
namespace {

using namespace std::chrono_literals;

constexpr auto kCollectPeriod = 100ms;
constexpr auto kTimeout = 1s;
constexpr Nanos kMemoryPeriod = kSecond;

// A flush that takes longer may be stuck under a lock of CUPTI's, which the job must not wait for.
constexpr Nanos kLateFlush = 100 * kMillisecond;
constexpr int kMaxFailedClaims = 100;

// Kineto keeps its subscription for the life of the process.
std::atomic<bool> torch_has_profiled = false;
constinit thread_local bool leaves_calls_to_worker = false;

// Kineto then finalises CUPTI after each profile, from a thread of its own.
bool kineto_tears_down() {
  const char* setting = std::getenv("TEARDOWN_CUPTI");  // NOLINT(concurrency-mt-unsafe)
  return setting != nullptr && std::string_view(setting) == "1";
}

template <class T>
void append(std::vector<T>& to, const std::vector<T>& from) {
  to.insert(to.end(), from.begin(), from.end());
}

}  // namespace

// Both under `switching_`. Any failure ends tracing for good.
template <class Action>
void Gpu::guarded(Action action) {
  try {
    action();
  } catch (const std::exception& error) {
    fail(error);
  }
}

void Gpu::fail(const std::exception& error) {
  const auto* known = dynamic_cast<const cupti::Unavailable*>(&error);
  warn(known != nullptr ? *known : cupti::Unavailable("failed", error.what()));
  failed_ = true;
  if (claimed_.exchange(false) && tracing_) {
    tracing_->switch_off();
  }
  if (on_.exchange(false)) {
    Recorder::emit(DeviceCapture{false});
  }
}

void Gpu::warn(const cupti::Unavailable& why) {
  const std::scoped_lock lock(mutex_);
  results_.batch.losses.add("gpu_capture", why.reason);
  if (!std::exchange(warned_, true)) {
    results_.warnings.push_back(std::string(why.what()) + ", so GPU kernels are not recorded" +
                                (timer_ ? ". Steps are timed with CUDA events" : ""));
  }
}

void Gpu::attach() {
  const std::scoped_lock lock(switching_);
  // CUDA does not survive a fork.
  static const pid_t owner = getpid();
  if (attached_ || !capture_ || closed_ || owner != getpid()) {
    return;
  }
  guarded([&] {
    const cupti::Driver& driver = driver_.emplace(cupti::Driver::load());
    timer_.emplace(driver, probe_);
    int devices = 0;
    driver.cuDeviceGetCount(&devices);
    for (int device = 0; device < devices; ++device) {
      size_t bytes = 0;
      driver.cuDeviceTotalMem_v2(&bytes, device);
      capacities_.push_back(bytes);
    }
    probe_.watch_device_allocator();
    library_ = cupti::Library::load();
    claim_at_next_boundary_ = true;
    apply();
  });
  attached_ = true;
}

void Gpu::claim() {
  // The subscriber may be torch.profiler, from before otelprof started. Its next profile triggers a new try.
  if (!torch_has_profiled && library_ && library_->has_subscriber()) {
    warn(cupti::Library::taken());
    return;
  }
  try {
    if (library_) {
      (tracing_ ? *tracing_ : tracing_.emplace(*library_)).claim();
      claimed_ = true;
      failed_claims_ = 0;
    }
  } catch (const cupti::Unavailable&) {
    // torch's profiler may let go a little after its stop.
    if (!torch_has_profiled || ++failed_claims_ > kMaxFailedClaims) {
      throw;
    }
    claim_at_next_boundary_ = true;
  }
}

bool Gpu::is_flush_late() const {
  const Nanos since = flushing_since_;
  return since != 0 && monotonic_now() - since > kLateFlush;
}

void Gpu::apply() {
  if (!failed_ && !torch_profiler_running_ && claim_at_next_boundary_.exchange(false)) {
    claim();
  }
  if (const bool on = wanted_ && claimed_; tracing_ && on != on_) {
    if (on) {
      tracing_->switch_on();
    } else {
      tracing_->switch_off();
    }
    on_ = on;
    last_on_ = monotonic_now();
    Recorder::emit(DeviceCapture{on});
  }
}

void Gpu::want(bool tracing) {
  wanted_ = tracing && !closed_;
  if (!attached_ || (tracing == on_ && !claim_at_next_boundary_)) {
    return;
  }
  std::unique_lock lock(switching_, std::defer_lock);
  if (leaves_calls_to_worker || closed_ || is_flush_late() || !lock.try_lock()) {
    changed_.notify_all();
    return;
  }
  const Nanos start = monotonic_now();
  guarded([&] { apply(); });
  const std::scoped_lock handing_over(mutex_);
  results_.cost += monotonic_now() - start;
}

void Gpu::step_boundary(StepId ends, StepId begins) {
  if (!attached_ || closed_ || leaves_calls_to_worker) {
    return;
  }
  if (begins != 0 && claim_at_next_boundary_) {
    want(wanted_);
  }
  const std::optional<int> device = timer_ ? timer_->record_boundary(ends, begins, !claimed_) : std::nullopt;
  if (device && ends != 0) {
    read_memory(*device);
  }
}

void Gpu::read_memory(int device) {
  OtelprofDeviceMemory memory{};
  if (device < std::ssize(capacities_) && probe_.read_device_memory(device, &memory) &&
      memory.reserved != 0) {
    Recorder::emit(DeviceMemory{{"cuda", device},
                                memory.allocated,
                                memory.reserved,
                                memory.peak,
                                capacities_[static_cast<size_t>(device)],
                                true});
  }
}

void Gpu::torch_profiler_starts() {
  const std::scoped_lock lock(switching_);
  torch_profiler_running_ = torch_has_profiled = true;
  if (!claimed_.exchange(false)) {
    return;
  }
  guarded([&] {
    // First, so that a flush which never returns does not leave our settings in torch.profiler's profile.
    apply();
    if (tracing_) {
      tracing_->release();
    }
    std::unique_lock flushing(collecting_, std::defer_lock);
    const auto deadline = std::chrono::steady_clock::now() + kTimeout;
    while (!flushing.try_lock()) {
      if (std::chrono::steady_clock::now() > deadline) {
        throw cupti::Unavailable("failed", "CUPTI does not answer");
      }
      std::this_thread::sleep_for(1ms);
    }
    collect(true);
  });
}

void Gpu::torch_profiler_stopped() {
  const std::scoped_lock lock(switching_);
  if (std::exchange(torch_profiler_running_, false) && library_ && kineto_tears_down()) {
    fail(cupti::Unavailable("taken", "TEARDOWN_CUPTI=1 lets torch.profiler shut CUPTI down"));
  }
  claim_at_next_boundary_ = library_ && !failed_;
}

// Under `collecting_`.
void Gpu::collect(bool forced) {
  if (!tracing_) {
    return;
  }
  cupti::Batch batch;
  const Ticks delivered = tracing_->collect(batch, forced);
  const std::scoped_lock lock(mutex_);
  results_.batch.losses.add(batch.losses);
  if (results_.batch.work.size() + results_.batch.launches.size() < cupti::Batch::kMaxRecords) {
    append(results_.batch.launches, batch.launches);
    append(results_.batch.work, batch.work);
  } else {
    results_.batch.losses.add("gpu_records", "queue_full", batch.launches.size() + batch.work.size());
  }
  results_.delivered = std::max(results_.delivered, delivered);
  tracing_->check_times();
}

void Gpu::apply_and_flush(bool last) {
  std::unique_lock switching(switching_);
  guarded([&] { apply(); });
  if (!claimed_ || (!on_ && monotonic_now() - last_on_ >= 2 * DeviceJoin::kTimeout)) {
    return;
  }
  try {
    const std::scoped_lock flushing(collecting_);
    // A job thread may switch meanwhile.
    switching.unlock();
    flushing_since_ = monotonic_now();
    collect(false);
    if (last) {
      collect(true);
    }
  } catch (const std::exception& error) {
    const std::scoped_lock lock(switching_);
    fail(error);
  }
  flushing_since_ = 0;
}

void Gpu::work() {
  if (driver_) {
    uint32_t mode = cupti::kRelaxedCapture;
    driver_->cuThreadExchangeStreamCaptureMode(&mode);
  }
  Nanos memory_due = 0;
  for (bool last = false; !last;) {
    {
      std::unique_lock lock(mutex_);
      if (!stopping_) {
        changed_.wait_for(lock, kCollectPeriod);
      }
      last = stopping_;
    }
    apply_and_flush(last);
    // Other devices than the job's current one, and jobs whose steps have no boundary on their own thread.
    if (!last && monotonic_now() >= memory_due) {
      memory_due = monotonic_now() + kMemoryPeriod;
      for (int device = 0; device < std::ssize(capacities_); ++device) {
        read_memory(device);
      }
    }
  }
  const std::scoped_lock lock(mutex_);
  stopped_ = true;
  changed_.notify_all();
}

// Under `mutex_`.
void Gpu::start_worker_once() {
  if (!stopping_ && !worker_.joinable()) {
    worker_ = start_thread("otelprof-gpu", [self = shared_from_this()] { self->work(); });
  }
}

void Gpu::leave_calls_to_worker() { leaves_calls_to_worker = true; }

Gpu::Results Gpu::take_results() {
  if (!attached_) {
    return {};
  }
  const std::scoped_lock lock(mutex_);
  start_worker_once();
  return std::exchange(results_, {});
}

void Gpu::stop() {
  closed_ = true;
  want(false);
  std::unique_lock lock(mutex_);
  if (attached_ && last_on_ != 0) {
    start_worker_once();
  }
  stopping_ = true;
  changed_.notify_all();
  if (worker_.joinable()) {
    const bool finished = changed_.wait_for(lock, kTimeout, [this] { return stopped_; });
    lock.unlock();
    finished ? worker_.join() : worker_.detach();
  }
}

}  // namespace otelprof
