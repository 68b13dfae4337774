// What `otelprof/hooks` installs in torch. Those on the path of every step use Python's C API: they
// cost less, and have no Python frame for torch.compile to trace.
#include <algorithm>

#include "live/tap.h"
#include "python/bindings.h"
#include "record/recorder.h"

namespace otelprof::python {
namespace {

template <class... Arguments>
void tell_stepper(void (Stepper::*event)(Arguments...), Arguments... arguments) {
  if (const std::shared_ptr<Stepper> stepper = tap::stepper()) {
    (*stepper.*event)(arguments...);
  }
}

// No destructor may be pending here: at exit, Python unwinds a daemon thread without its GIL.
PyObject* run_backward(PyObject* original, PyObject* const* arguments, Py_ssize_t count, PyObject* keywords) {
  tap::begin_phase(Phase::Backward);
  PyObject* result = PyObject_Vectorcall(original, arguments, static_cast<size_t>(count), keywords);
  tap::end_phase(Phase::Backward);
  return result;
}

PyObject* on_garbage_collection(PyObject* /*self*/, PyObject* const* arguments, Py_ssize_t count) {
  if (count > 0 && PyUnicode_Check(arguments[0]) &&
      PyUnicode_CompareWithASCIIString(arguments[0], "start") == 0) {
    tap::begin_phase(Phase::Gc);
  } else {
    tap::end_phase(Phase::Gc);
  }
  Py_RETURN_NONE;
}

template <class Function>
PyMethodDef method(const char* name, Function* function, int flags) {
  return {name, reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(function)), flags, nullptr};
}

py::object builtin(PyMethodDef& definition, py::handle self) {
  return py::reinterpret_steal<py::object>(PyCFunction_New(&definition, self.ptr()));
}

Phase phase_of(std::string_view label) {
  const auto* found = std::ranges::find(kPhaseLabels, label);
  if (found == kPhaseLabels.end()) {
    throw py::value_error("no phase is called " + std::string(label));
  }
  return static_cast<Phase>(found - kPhaseLabels.begin());
}

}  // namespace

void bind_hooks(py::module_& module) {
  static PyMethodDef backward = method("_engine_run_backward", run_backward, METH_FASTCALL | METH_KEYWORDS);
  static PyMethodDef collection = method("on_garbage_collection", on_garbage_collection, METH_FASTCALL);

  module.def("wrap_backward", [](py::handle original) { return builtin(backward, original); });
  module.attr("on_garbage_collection") = builtin(collection, py::none());
  module.def("begin_phase", [](std::string_view label) { tap::begin_phase(phase_of(label)); });
  module.def("end_phase", [](std::string_view label) { tap::end_phase(phase_of(label)); });
  module.def("note_range", [](py::handle text) { Recorder::emit(RangeNote{}, utf8_of(text)); });
  module.def("set_evaluating", tap::set_evaluating);
  module.def("optimizer_built", [] { tell_stepper(&Stepper::optimizer_built); });
  module.def("scaler_updated", [] { tell_stepper(&Stepper::scaler_updated); });
  module.def("optimizer_stepped", [](py::handle optimizer) {
    tap::wake();
    tell_stepper(&Stepper::optimizer_stepped, uint64_t{reinterpret_cast<uintptr_t>(optimizer.ptr())});
  });
}

}  // namespace otelprof::python
