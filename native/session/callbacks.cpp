#include "session/callbacks.h"

#include <dlfcn.h>
#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <mutex>
#include <stdexcept>
#include <utility>

#include "model/names.h"
#include "session/collectives.h"

namespace otelprof::callbacks {
namespace {

// Launchers and imports run a few ops of their own.
constexpr int kOpsToWake = 64;

struct Connection {
  std::mutex mutex;
  std::shared_ptr<StepTracker> tracker;
  std::function<void()> wake;
  StepRanges step_ranges;
};

std::atomic<const OtelprofProbe*> connected_probe = nullptr;
std::atomic<bool> asleep = false;
std::atomic<int> ops_until_wake = 0;
std::atomic<bool> observing_deep = false;
std::atomic<void (*)()> emit_call_site = nullptr;
std::atomic<int> backward_passes = 0;
std::atomic<bool> any_backward_pass = false;
std::atomic<bool> has_step_ranges = false;
std::atomic<Nanos> own_time = 0;

std::atomic<bool> device_is_timed = false;

// Where the host has spent long between two calls or returns of a model's modules. Those are numbered from 1.
struct HostGaps {
  Nanos last_edge = 0;
  uint32_t edges = 0;
  // The edges after which the last call of a model had such gaps, and after which this one has.
  std::array<uint32_t, 3> expected{};
  std::array<uint32_t, 3> found{};
  size_t count = 0;
};

struct ThreadState {
  HostGaps gaps;
  bool evaluating = false;
  bool ran_backward = false;
  bool counts_own_time = false;

  // Backward passes nest, so each needs a token of its own.
  std::array<uint8_t, kPhaseLabels.size()> depth{};
};
constinit thread_local ThreadState this_thread;

// Never destroyed, since torch's threads can outlive our static objects.
Connection& connection() {
  static Connection* current = [] {
    pthread_atfork(nullptr, nullptr, [] {
      connected_probe = nullptr;
      ops_until_wake = 0;
      backward_passes = 0;
      own_time = 0;
      this_thread = {};
      current = new Connection;
    });
    return new Connection;
  }();
  return *current;
}

template <class T>
void emit_if_connected(const T& event, std::string_view text = {}) {
  if (connected()) {
    Recorder::emit(event, text);
  }
}

void note_phase_of_range(std::string_view name, bool begins) {
  if (const Phase phase = names_collective(name) ? Phase::Collective : phase_marked_by(name);
      phase != Phase::Other) {
    notify_tracker(&StepTracker::phase_changed, phase, begins);
  }
}

bool is_step_range(std::string_view name) noexcept {
  if (!has_step_ranges.load(std::memory_order_relaxed)) {
    return false;
  }
  try {
    std::unique_lock lock(connection().mutex);
    const StepRanges ranges = connection().step_ranges;
    lock.unlock();
    return ranges.matches(name);
  } catch (const std::exception&) {
    return false;
  }
}

// Returns whether the state changed.
bool mark_evaluating(bool evaluating) {
  if (std::exchange(this_thread.evaluating, evaluating) == evaluating) {
    return false;
  }
  notify_tracker(&StepTracker::phase_changed, Phase::Eval, evaluating);
  return true;
}

void begin_op(uint64_t token, const char* name, bool async) {
  if (!connected()) [[unlikely]] {
    return;
  }
  if (ops_until_wake.load(std::memory_order_relaxed) > 0 && ops_until_wake.fetch_sub(1) == 1) [[unlikely]] {
    wake();
  }
  Recorder::emit(RangeBegin{token, Kind::Op, async}, name);
}

void end_op(uint64_t token) { emit_if_connected(RangeEnd{token, true}); }

void begin_user_range(uint64_t token, const char* name, bool async) {
  if (!connected()) {
    return;
  }
  const std::string_view text = name;
  if (is_step_range(text)) {
    wake();
    notify_tracker(&StepTracker::step_range_began, token);
    share_dispatch_state();
  }
  if (phase_marked_by(text) == Phase::Data) {
    notify_tracker(&StepTracker::fetch_begins);
  }
  if (names_collective(text)) {
    collectives::range_began(token);
  }
  Recorder::emit(RangeBegin{token, Kind::Annotation, async}, text);
  note_phase_of_range(text, true);
  if (text.starts_with(kOptimizerStepPrefix)) {
    notify_tracker(&StepTracker::optimizer_range_began);
  }
}

void end_user_range(uint64_t token, const char* name) {
  if (names_collective(name)) {
    collectives::range_ended(token);
  }
  if (!connected()) {
    return;
  }
  Recorder::emit(RangeEnd{token, false});
  note_phase_of_range(name, false);
  if (std::string_view(name).starts_with(kOptimizerStepPrefix)) {
    notify_tracker(&StepTracker::optimizer_range_ended);
  }
  if (is_step_range(name)) {
    notify_tracker(&StepTracker::step_range_ended, token);
  }
}

void describe(const OtelprofOp* op, const char* inputs, uint32_t bytes) {
  if (auto* emit_site = emit_call_site.load(std::memory_order_relaxed); emit_site != nullptr && connected()) {
    emit_site();
  }
  emit_if_connected(OpDescription{*op}, {inputs, bytes});
}

void describe_collective(const OtelprofCollective* collective, const char* group) {
  emit_if_connected(CollectiveDescription{*collective}, group);
}

void allocated(uint64_t address, uint64_t bytes, OtelprofDevice device) {
  emit_if_connected(Allocation{address, bytes, device});
}
void freed(uint64_t address, uint64_t bytes, OtelprofDevice device) {
  emit_if_connected(Free{address, bytes, device});
}

void out_of_memory(uint64_t bytes, OtelprofDevice device, OtelprofDeviceMemory held, uint64_t free,
                   uint64_t capacity) {
  emit_if_connected(OutOfMemory{bytes, device, held, free, capacity});
  wake();
}

uint64_t token_of(Phase phase) {
  const uint8_t& depth = this_thread.depth[index(phase)];
  return reinterpret_cast<uintptr_t>(&depth) ^ (uint64_t{depth} << 56U);
}

}  // namespace

const OtelprofCore& core() {
  static constexpr OtelprofCore kCore{kOtelprofApiVersion,
                                      begin_op,
                                      end_op,
                                      begin_user_range,
                                      end_user_range,
                                      describe,
                                      describe_collective,
                                      allocated,
                                      freed,
                                      out_of_memory,
                                      collectives::find_group,
                                      collectives::add_group,
                                      collectives::begin_launch,
                                      collectives::end_launch,
                                      collectives::end_work};
  return kCore;
}

const OtelprofProbe& load_probe(const char* path) {
  void* library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
  void* attach = library != nullptr ? dlsym(library, "otelprof_attach") : nullptr;
  if (attach == nullptr) {
    throw std::runtime_error(dlerror());  // NOLINT(concurrency-mt-unsafe): glibc keeps one for each thread
  }
  const OtelprofProbe* probe = reinterpret_cast<decltype(&otelprof_attach)>(attach)(&core());
  if (probe == nullptr) {
    throw std::runtime_error("it was built for another version of otelprof");
  }
  return *probe;
}

void connect(const OtelprofProbe& probe, std::shared_ptr<StepTracker> tracker, std::function<void()> wake,
             StepRanges step_ranges) {
  const std::scoped_lock lock(connection().mutex);
  has_step_ranges = !step_ranges.is_empty();
  connection().step_ranges = std::move(step_ranges);
  connection().tracker = std::move(tracker);
  connection().wake = std::move(wake);
  connected_probe = &probe;
  any_backward_pass = false;
  ops_until_wake = kOpsToWake;
  asleep = true;
}

void disconnect() {
  const std::scoped_lock lock(connection().mutex);
  device_is_timed = false;
  connection().tracker.reset();
  connection().wake = nullptr;
  connected_probe = nullptr;
  ops_until_wake = 0;
}

std::shared_ptr<StepTracker> tracker() {
  const std::scoped_lock lock(connection().mutex);
  return connection().tracker;
}

void wake() {
  if (!asleep.load(std::memory_order_relaxed)) {
    return;
  }
  asleep = false;
  ops_until_wake = 0;
  const std::scoped_lock lock(connection().mutex);
  try {
    if (connection().wake) {
      connection().wake();
    }
  } catch (const std::exception&) {
    // The process may be short of threads or memory for now, so the next step tries again.
    asleep = true;
  }
}

bool watch_collectives() {
  const OtelprofProbe* probe = connected_probe;
  return probe != nullptr && probe->watch_collectives != nullptr && probe->watch_collectives();
}

bool connected() { return connected_probe.load(std::memory_order_relaxed) != nullptr; }
bool awake() { return connected() && !asleep.load(std::memory_order_relaxed); }

bool is_compiling() { return this_thread.depth[index(Phase::Compile)] != 0; }
bool in_backward() { return backward_passes.load(std::memory_order_relaxed) > 0; }
bool has_run_backward() { return any_backward_pass.load(std::memory_order_relaxed); }
bool may_read_gradients() {
  return this_thread.ran_backward && backward_passes == this_thread.depth[index(Phase::Backward)];
}

void set_deep(bool deep) { observing_deep.store(deep, std::memory_order_relaxed); }
bool deep() { return connected() && observing_deep.load(std::memory_order_relaxed); }
void find_call_sites_with(void (*emit_site)()) { emit_call_site = emit_site; }

Nanos begin_own_time() {
  return awake() && !std::exchange(this_thread.counts_own_time, true) ? thread_cpu_time() : 0;
}

void end_own_time(Nanos begun) {
  if (begun != 0 && std::exchange(this_thread.counts_own_time, false) && connected()) {
    own_time += thread_cpu_time() - begun;
  }
}

Nanos take_own_time() { return own_time.exchange(0); }

double calibrate(const OtelprofProbe& probe) {
  constexpr int kOps = 200;
  Nanos best = kSecond;
  connected_probe = &probe;
  for (int round = 0; round < 5; ++round) {
    const Nanos start = monotonic_now();
    probe.calibrate(kOps);
    best = std::min(best, monotonic_now() - start);
    Recorder::instance().discard();
  }
  connected_probe = nullptr;
  return static_cast<double>(best) / kOps;
}

void begin_phase(Phase phase) {
  // Until the drain thread has started, garbage collections would only fill the rings.
  const bool idle_collection = phase == Phase::Gc && ops_until_wake.load(std::memory_order_relaxed) > 0;
  if (!connected() || idle_collection) {
    return;
  }
  if (phase == Phase::Backward || phase == Phase::Checkpoint) {
    mark_evaluating(false);
  }
  ++this_thread.depth[index(phase)];
  Recorder::emit(RangeBegin{token_of(phase), Kind::Phase, false}, kPhaseLabels[index(phase)]);
  if (phase != Phase::Gc) {
    notify_tracker(&StepTracker::phase_changed, phase, true);
  }
  if (phase == Phase::Backward) {
    ++backward_passes;
    any_backward_pass = this_thread.ran_backward = true;
    wake();
    share_dispatch_state();
    notify_tracker(&StepTracker::backward_began);
  }
}

void end_phase(Phase phase) {
  if (this_thread.depth[index(phase)] == 0) {
    return;
  }
  Recorder::emit(RangeEnd{token_of(phase), false});
  --this_thread.depth[index(phase)];
  if (phase != Phase::Gc) {
    notify_tracker(&StepTracker::phase_changed, phase, false);
  }
  if (phase == Phase::Backward) {
    --backward_passes;
    notify_tracker(&StepTracker::backward_ended);
  }
}

// `train` calls itself for each submodule, and only the first call is of interest.
void switch_mode(const ModeSwitch& change) {
  if (connected() && mark_evaluating(!change.training)) {
    Recorder::emit(change);
  }
}

bool in_eval_mode() { return this_thread.evaluating; }

void call_model(const ModelCall& call, bool is_step) {
  if (call.with_grad && call.training) {
    mark_evaluating(false);
  }
  notify_tracker(&StepTracker::model_called, is_step);
  Recorder::emit(call);
  HostGaps& gaps = this_thread.gaps;
  gaps = {.last_edge = times_device() ? monotonic_now() : 0, .expected = gaps.found};
}

void set_times_device(bool times) { device_is_timed = times; }
bool times_device() { return device_is_timed.load(std::memory_order_relaxed); }

// Events before and after a gap show whether the device ran out of work in it.
void pass_module_edge() {
  constexpr Nanos kLeastGap = 2 * kMillisecond;
  HostGaps& gaps = this_thread.gaps;
  if (gaps.last_edge == 0) {
    return;
  }
  const Nanos now = monotonic_now();
  const bool ends_gap =
      now - std::exchange(gaps.last_edge, now) > kLeastGap && gaps.count < gaps.found.size();
  if (ends_gap) {
    gaps.found[gaps.count++] = gaps.edges;
  }
  if (++gaps.edges; ends_gap || std::ranges::count(gaps.expected, gaps.edges) != 0) {
    notify_tracker(&StepTracker::reached, Edge::PhaseChanges);
  }
}

void share_dispatch_state() {
  if (const OtelprofProbe* probe = connected_probe.load(std::memory_order_relaxed); probe != nullptr) {
    Recorder::share_thread_state(probe->dispatch_state());
  }
}

}  // namespace otelprof::callbacks
