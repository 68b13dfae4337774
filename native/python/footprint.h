// Measures the bytes of parameters, gradients and optimizer state. It runs no Python. All of these need the
// GIL.
#pragma once

#include <Python.h>

#include "record/events.h"

namespace otelprof::python::footprint {

void note_model(PyObject* model) noexcept;
void note_optimizer(PyObject* optimizer) noexcept;
// Measuring walks the whole model. So it is due only in deep steps, and once an optimizer has made its state.
bool is_due() noexcept;
// Where in a step the tensors may have changed.
enum class Occasion : uint8_t { Forward, Backward, StepEnd };
// Measures if that is due, and only on a step's first occasions of each kind. A step may have thousands.
void measure(Occasion occasion) noexcept;
void measure_now() noexcept;
// As of the last measurement.
GradientUse gradient_use(PyObject* module) noexcept;

}  // namespace otelprof::python::footprint
