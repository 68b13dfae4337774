// `_native.Patch` stands in for a function of another package, and calls a hook around it. A wrapper written
// in Python would add a frame to tracebacks, warnings and recursions. A patch adds none, and passes every
// question about itself on to the original. All of this needs the GIL.
#pragma once

#include <pybind11/pybind11.h>

namespace otelprof::python {

// A call as Python's vectorcall protocol gives it.
struct Call {
  PyObject* original;
  PyObject* const* arguments;
  // The number of positional arguments, with the protocol's flag.
  size_t flagged_count;
  PyObject* keyword_names;

  [[nodiscard]] Py_ssize_t positional() const { return PyVectorcall_NARGS(flagged_count); }
  [[nodiscard]] Py_ssize_t all() const {
    return positional() + (keyword_names != nullptr ? PyTuple_GET_SIZE(keyword_names) : 0);
  }
  [[nodiscard]] PyObject* run() const {
    return PyObject_Vectorcall(original, arguments, flagged_count, keyword_names);
  }
};

// A hook for the path of every step. It runs the call itself, and gives its result. No destructor may be
// pending meanwhile: at exit, Python unwinds a daemon thread without its GIL.
using NativeHook = PyObject* (*)(const Call& call);

// The object that Python passes to `Patch` for a native hook.
pybind11::capsule as_python_object(NativeHook hook);

}  // namespace otelprof::python
