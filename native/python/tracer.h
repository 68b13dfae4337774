// Finds modules and call sites on deep steps, with a C-level profile function on the step's thread.
// A global module hook would make torch.compile warn or break its graph. All of these need the GIL.
#pragma once

#include <pybind11/pybind11.h>

namespace otelprof::python::tracer {

// Starts or stops tracing this thread, as the step that is open or about to begin needs. A profile
// function that someone else has set is never replaced.
void follow_level();

// Around compilation, which runs far more Python than any step.
void suspend();
void resume();

// Records the bytes of parameters, gradients and optimizer state, if the step is deep or an optimizer is new.
void note_optimizer(pybind11::handle optimizer);
void measure_footprint();

}  // namespace otelprof::python::tracer
