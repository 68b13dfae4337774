// The way in for everything that happens on the job's threads: the probe's callbacks and the Python
// hooks. None of it waits, takes the GIL or lets an exception out.
#pragma once

#include <functional>
#include <memory>
#include <string_view>

#include "pace/stepper.h"
#include "probe/api.h"
#include "record/events.h"

namespace otelprof::tap {

// Loads a compiled probe, for good. Throws if it does not load.
const OtelprofProbe& load_probe(const char* path);
const OtelprofCore& core();

// Until the process shows that it runs a model, it records with no thread, port or file. Then `wake`
// is called on whichever thread showed it, and again later if it throws.
void connect(const OtelprofProbe& probe, std::shared_ptr<Stepper> stepper, std::function<void()> wake);
void disconnect();
// Null when disconnected.
std::shared_ptr<Stepper> stepper();
void wake();

// Times an op's callbacks, in nanoseconds, and leaves the recorder empty. For use before `connect`.
double rehearse(const OtelprofProbe& probe);

// Whether some open step is at level `deep`.
void set_deep(bool deep);
bool deep();
bool connected();
// See `OtelprofProbe::listens_alone`.
bool listens_alone();
// On any thread.
bool in_backward();
// `emit_site` is called ahead of each deep op's description, on its thread and without the GIL.
void find_call_sites_with(void (*emit_site)());

void begin_phase(Phase phase);
void end_phase(Phase phase);
void set_evaluating(bool evaluating);
// Lets the watchdog tell whether this thread is inside an op.
void share_dispatch_state();

}  // namespace otelprof::tap
