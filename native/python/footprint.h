// Measures the bytes of parameters, gradients and optimizer state. It runs no Python. All of these need the
// GIL.
#pragma once

#include <Python.h>

namespace otelprof::python::footprint {

void note_model(PyObject* model) noexcept;
void note_optimizer(PyObject* optimizer) noexcept;
// Records the bytes, if a step is deep or an optimizer is new.
// Otherwise it measures only in deep steps, and once an optimizer has made its state.
void measure(bool always = false) noexcept;

}  // namespace otelprof::python::footprint
