// Sees each outermost call of a model, at every level. A module hook or a patch of `__call__` would change
// what torch.compile, export and pickle see. So this wraps the `tp_call` slot of each subclass of
// `nn.Module`, through which the interpreter calls an object. Python code cannot see that slot. All of these
// need the GIL.
#pragma once

#include <Python.h>
#include <pybind11/pybind11.h>

namespace otelprof::python::model_calls {

// Python resets a class's slot when it makes the class, and whenever `__call__` is assigned, as torch.fx
// does. This wraps such slots again: `now`, or else in some of the steps for which it is called.
void keep_watching(bool now = false);
void watch_class_of(PyObject* module);
// The last call was in training mode, or there has been none.
bool last_was_training();
void note_training();
// Of the first model that was called since this was last asked. It is false once the job has trained.
bool take_input_needs_gradient();

}  // namespace otelprof::python::model_calls
