// What a module and the arguments of its call show of it. No Python runs here, and no mode or tracer of the
// job's sees anything. All of these need the GIL.
#pragma once

#include <pybind11/pybind11.h>

#include <string>

#include "record/events.h"

namespace otelprof::python::model_facts {

// `watchers` are built-in functions. If one gives a true value, a question to a tensor would be seen or
// traced.
void learn_from_torch(const pybind11::object& is_grad_enabled, const pybind11::type& tensor_class,
                      const pybind11::tuple& watchers);

// A loss or a transform is a module too, but has neither parameters nor submodules.
bool is_model(PyObject* module);
// The model inside torch.compile's or DDP's wrapper.
PyObject* unwrapped(PyObject* module);
std::string name_of(PyObject* model);
bool is_grad_enabled();
// Without the sizes.
ModelCall describe(PyObject* module);

// Borrowed, or null. A subclass is left alone, because its shape may be computed in Python.
PyObject* first_tensor(PyObject* value, int depth);
// `add_sizes` and `requires_grad` take null for no tensor.
void add_sizes(ModelCall& call, PyObject* tensor);
bool requires_grad(PyObject* tensor);
// Only for a tensor whose sizes could be read.
bool holds_indices(PyObject* tensor);
// The value is a tensor and no subclass, and no mode or tracer would see it being asked anything.
bool is_plain_tensor(PyObject* value);

// `questions` is a tuple of built-in functions. One that fails counts as true.
bool any_true(PyObject* questions);

}  // namespace otelprof::python::model_facts
