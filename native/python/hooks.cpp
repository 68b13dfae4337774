// What `otelprof/hooks` installs in torch. Those on the path of every step use Python's C API: they
// cost less, and have no Python frame for torch.compile to trace.
#include <algorithm>
#include <utility>

#include "python/bindings.h"
#include "python/tracer.h"
#include "session/callbacks.h"

namespace otelprof::python {
namespace {

// Guarded by the GIL.
bool stepped_in_backward = false;

using callbacks::notify_tracker;

// No destructor may be pending here: at exit, Python unwinds a daemon thread without its GIL.
PyObject* run_backward(PyObject* original, PyObject* const* arguments, Py_ssize_t count, PyObject* keywords) {
  callbacks::begin_phase(Phase::Backward);
  PyObject* result = PyObject_Vectorcall(original, arguments, static_cast<size_t>(count), keywords);
  // Optimizers that stepped inside the pass end a step with it.
  const bool ends_step = result != nullptr && std::exchange(stepped_in_backward, false);
  if (ends_step) {
    tracer::measure_footprint();
  }
  callbacks::end_phase(Phase::Backward);
  if (ends_step) {
    tracer::follow_level();
  }
  return result;
}

PyObject* optimizer_stepped(PyObject* /*self*/, PyObject* optimizer) {
  callbacks::wake();
  tracer::note_optimizer(optimizer);
  // Inside a backward pass there may be an optimizer for each parameter, so that is measured once.
  stepped_in_backward = callbacks::in_backward();
  if (!stepped_in_backward) {
    tracer::measure_footprint();
  }
  notify_tracker(&StepTracker::optimizer_stepped, uint64_t{reinterpret_cast<uintptr_t>(optimizer)});
  tracer::follow_level();
  Py_RETURN_NONE;
}

PyObject* on_garbage_collection(PyObject* /*self*/, PyObject* const* arguments, Py_ssize_t count) {
  if (count > 0 && PyUnicode_Check(arguments[0]) &&
      PyUnicode_CompareWithASCIIString(arguments[0], "start") == 0) {
    callbacks::begin_phase(Phase::Gc);
  } else {
    callbacks::end_phase(Phase::Gc);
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

uint64_t autograd_sequence() {
  const py::gil_scoped_acquire locked;
  try {
    return py::module_::import("torch.autograd").attr("_get_sequence_nr")().cast<uint64_t>();
  } catch (const std::exception&) {
    return 0;
  }
}

}  // namespace

const OtelprofProbe& absent_probe() {
  static constexpr OtelprofProbe kAbsent{[] { return true; },
                                         [](OtelprofObserve) {},
                                         [](int) {},
                                         autograd_sequence,
                                         []() -> const void* { return nullptr; },
                                         [](const void*) { return false; },
                                         [](int, OtelprofDeviceMemory*) { return false; },
                                         [](int) -> void* { return nullptr; },
                                         [] {}};
  return kAbsent;
}

void bind_hooks(py::module_& module) {
  static PyMethodDef backward = method("_engine_run_backward", run_backward, METH_FASTCALL | METH_KEYWORDS);
  static PyMethodDef stepped = method("optimizer_stepped", optimizer_stepped, METH_O);
  static PyMethodDef collection = method("on_garbage_collection", on_garbage_collection, METH_FASTCALL);

  module.def("wrap_backward", [](py::handle original) { return builtin(backward, original); });
  module.attr("on_garbage_collection") = builtin(collection, py::none());
  module.def("begin_phase", [](std::string_view label) {
    callbacks::begin_phase(phase_of(label));
    if (phase_of(label) == Phase::Compile) {
      tracer::suspend();
    }
  });
  module.def("end_phase", [](std::string_view label) {
    callbacks::end_phase(phase_of(label));
    if (phase_of(label) == Phase::Compile) {
      tracer::resume();
    }
  });
  module.def("begin_range", [](uint64_t token, py::handle name) {
    callbacks::core().begin_user_range(token, utf8_of(name).c_str(), false);
  });
  module.def("end_range", [](uint64_t token, py::handle name) {
    callbacks::core().end_user_range(token, utf8_of(name).c_str());
  });
  module.def("perturb_step", [] { Recorder::emit(Perturbation{}); });
  module.def("in_backward", callbacks::in_backward);
  module.def("note_range", [](py::handle text) { Recorder::emit(RangeNote{}, utf8_of(text)); });
  module.def("set_evaluating", [](bool evaluating) {
    callbacks::set_evaluating(evaluating);
    // A job that only infers has no other hook from which the tracer could be installed.
    if (evaluating && callbacks::deep()) {
      tracer::follow_level();
    }
  });
  module.def("optimizer_built", [] {
    notify_tracker(&StepTracker::optimizer_built);
    tracer::follow_level();
  });
  module.def("scaler_updated", [] {
    notify_tracker(&StepTracker::scaler_updated);
    tracer::follow_level();
  });
  module.attr("optimizer_stepped") = builtin(stepped, py::none());
}

}  // namespace otelprof::python
