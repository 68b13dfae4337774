// Finds the methods through which a job runs a model without calling it, such as `agent.act` or
// `model.forward`. Nothing is patched: the call of a layer looks at the frames above it.
#pragma once

#include <Python.h>

#include "model/stacks.h"

namespace otelprof::python::model_methods {

// Both functions need the GIL. The first is for a thread's outermost call of a module.
void note_call(PyTypeObject* module_class, bool with_grad) noexcept;
// A method that is running as a backward pass begins holds the training loop, and is not the model.
void note_backward() noexcept;

// Any thread may ask.
ModelMethod find(const void* code) noexcept;

}  // namespace otelprof::python::model_methods
