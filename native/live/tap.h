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
// is called, once, on whichever thread showed it.
void connect(const OtelprofProbe& probe, std::shared_ptr<Stepper> stepper, std::function<void()> wake);
void disconnect();
// Null when disconnected.
std::shared_ptr<Stepper> stepper();
void wake();

void begin_phase(Phase phase);
void end_phase(Phase phase);
void set_evaluating(bool evaluating);
// Lets the watchdog tell whether this thread is inside an op.
void share_dispatch_state();

}  // namespace otelprof::tap
