// Names the modules that deep steps call, as `named_modules` does. All of these need the GIL.
#pragma once

#include <Python.h>

#include <cstdint>

namespace otelprof::python::module_paths {

// Begins the range of a module's call, and gives its token. `model` is the thread's outermost call of a
// model, or null if this call is outside any.
uint64_t begin_call(PyObject* module, PyObject* model) noexcept;
void forget();

}  // namespace otelprof::python::module_paths
