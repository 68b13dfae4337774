// Measures the bytes of parameters, gradients and optimizer state. It runs no Python. All of these need the
// GIL.
#pragma once

#include <Python.h>

#include "record/events.h"

namespace otelprof::python::footprint {

void note_model(PyObject* model) noexcept;
void note_optimizer(PyObject* optimizer) noexcept;
// Without `always`, it measures only in deep steps, and once an optimizer has made its state.
void measure(bool always = false) noexcept;
// As of the last measurement.
GradientUse gradient_use(PyObject* module) noexcept;

}  // namespace otelprof::python::footprint
