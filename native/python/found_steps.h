// Makes a step of each call of a model that is outside all steps, as in a server. All of these need the GIL.
#pragma once

#include <pybind11/pybind11.h>

#include "record/events.h"

namespace otelprof::python::found_steps {

// The step that a call has begun, or has joined.
struct CallStep {
  StepId id = 0;
  bool is_own = false;
  // One of the job's, from a signal handler or another thread.
  bool has_exception = false;
  // The tracker that gave the id. A later session may give the same id to another step.
  const void* session = nullptr;
};

// Takes an `otelprof.hooks.model_steps.ModelSteps`, or None.
void find_with(const pybind11::object& helper);
// The calling thread is running a node of a backward pass.
bool is_in_graph_task();
// See `StepTracker::may_begin_step`.
bool may_begin(const ModelCall& call, uint32_t calls);
// For a thread that is outside steps. The id is 0 if the call serves no request.
CallStep enter(PyObject* module, const ModelCall& call);
// The call's exception stays set, unless another of the job's arrives meanwhile.
void leave(const CallStep& step);

}  // namespace otelprof::python::found_steps
