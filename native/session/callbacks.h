// Receives everything that happens on the job's threads, from the probe and from the Python hooks. None of it
// waits, takes the GIL or throws. torch's callbacks take no context argument, so this state is process-wide.
#pragma once

#include <functional>
#include <memory>

#include "model/step_ranges.h"
#include "record/recorder.h"
#include "schedule/step_tracker.h"

namespace otelprof::callbacks {

// Loads a compiled probe, for good. Throws if it does not load.
const OtelprofProbe& load_probe(const char* path);
const OtelprofCore& core();

// The drain thread is not started until the process runs ops or a model, or builds an optimizer. Then `wake`
// is called on the thread that did so, and again later if it throws.
void connect(const OtelprofProbe& probe, std::shared_ptr<StepTracker> tracker, std::function<void()> wake,
             StepRanges step_ranges);
void disconnect();
// Null when disconnected.
std::shared_ptr<StepTracker> tracker();
void wake();

// An allocation failure here must not reach torch.
template <class... Arguments>
void notify_tracker(void (StepTracker::*event)(Arguments...), Arguments... arguments) noexcept {
  try {
    if (const std::shared_ptr<StepTracker> current = tracker()) {
      (*current.*event)(arguments...);
    }
  } catch (const std::exception&) {
    Recorder::emit(Gap{1});
  }
}

// Times an op's callbacks, in nanoseconds, and leaves the recorder empty. For use before `connect`.
double calibrate(const OtelprofProbe& probe);

// Measures work on a job's thread that the cost model cannot estimate, such as otelprof's own Python. These
// may nest.
Nanos begin_own_time();
void end_own_time(Nanos begun);
Nanos take_own_time();

class OwnTime {
 public:
  OwnTime() = default;
  ~OwnTime() { end_own_time(begun_); }
  OwnTime(const OwnTime&) = delete;
  OwnTime& operator=(const OwnTime&) = delete;

 private:
  Nanos begun_ = begin_own_time();
};

// Whether some open step is at level `deep`.
void set_deep(bool deep);
bool deep();
bool connected();
// False if the probe cannot see their groups.
bool watch_collectives();
// The drain thread runs.
bool awake();
// The calling thread is inside torch.compile.
bool is_compiling();
// On any thread.
bool in_backward();
bool has_run_backward();
// The calling thread has run a backward pass, and no other thread is in one.
bool may_read_gradients();
// `emit_site` is called ahead of each deep op's description, on its thread and without the GIL.
void find_call_sites_with(void (*emit_site)());

void begin_phase(Phase phase);
void end_phase(Phase phase);
void switch_mode(const ModeSwitch& change);
// The calling thread has called `eval()` last, and has not trained since.
bool in_eval_mode();
// `is_step` says that the call has just begun a step of its own.
void call_model(const ModelCall& call, bool is_step);
// A module inside that model is called, or returns.
void pass_module_edge();
void set_times_device(bool times);
bool times_device();
// Lets the watchdog tell whether this thread is inside an op.
void share_dispatch_state();

}  // namespace otelprof::callbacks
