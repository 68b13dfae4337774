// Wraps the methods of torch.distributed that launch a collective or wait for one. A `Patch` cannot serve
// here: pybind11 takes any method that is not a built-in function for an override written in Python.
#include <unordered_map>

#include "python/bindings.h"
#include "python/patch.h"
#include "session/callbacks.h"
#include "session/collectives.h"

namespace otelprof::python {
namespace collective_calls {
namespace {

struct Wrapped {
  PyObject* original = nullptr;
  PyMethodDef definition{};
};

// A wrapper has the same `__self__` as its original, so that both are named and pickled alike. pybind11 makes
// one such object for each method. Guarded by the GIL, and never released, since the job may keep an alias.
auto& wrapped_by_self = *new std::unordered_map<PyObject*, Wrapped>;

// A launch takes options that say so. A send or a receive has none, and never blocks.
bool blocks(const Call& call) {
  static PyObject* const is_async = PyUnicode_InternFromString("asyncOp");
  if (std::string_view(reinterpret_cast<PyCFunctionObject*>(call.original)->m_ml->ml_name) == "wait") {
    return true;
  }
  PyObject* last = call.all() > 0 ? call.arguments[call.all() - 1] : Py_None;
  PyObject* answer =
      _PyType_Lookup(Py_TYPE(last), is_async) != nullptr ? PyObject_GetAttr(last, is_async) : nullptr;
  PyErr_Clear();
  Py_XDECREF(answer);
  return answer == Py_False;
}

// No destructor may be pending during the call: at exit, Python unwinds a daemon thread without its GIL.
PyObject* call_collective(PyObject* self, PyObject* const* arguments, Py_ssize_t count, PyObject* keywords) {
  const Call call{wrapped_by_self.find(self)->second.original, arguments, static_cast<size_t>(count),
                  keywords};
  const bool is_recorded = callbacks::awake();
  if (is_recorded) {
    const own_time::Section timed;
    Recorder::emit(CollectiveCall{true});
    if (callbacks::times_device()) {
      callbacks::notify_tracker(&StepTracker::reached,
                                blocks(call) ? Edge::BlockingCallBegins : Edge::AsyncCallBegins);
    }
  }
  PyObject* result = call.run();
  if (result == nullptr && PyErr_ExceptionMatches(PyExc_RuntimeError) != 0) {
    collectives::wait_failed();
  }
  if (is_recorded) {
    const own_time::Section timed;
    Recorder::emit(CollectiveCall{false});
    callbacks::notify_tracker(&StepTracker::reached, Edge::CallEnds);
  }
  return result;
}

// Takes a method as it is read from its class, and gives what to store there. None if another tool has
// replaced the method: its own wrapper then calls the original.
py::object wrap(const py::object& method_of_class) {
  PyObject* function = method_of_class.ptr();
  function = PyInstanceMethod_Check(function) ? PyInstanceMethod_GET_FUNCTION(function) : function;
  if (!PyCFunction_Check(function) || PyCFunction_GET_SELF(function) == nullptr) {
    return py::none();
  }
  const auto& original = *reinterpret_cast<PyCFunctionObject*>(function);
  const auto [entry, is_new] = wrapped_by_self.try_emplace(original.m_self);
  Wrapped& wrapped = entry->second;
  if (is_new) {
    wrapped.original = Py_NewRef(function);
    wrapped.definition = method(original.m_ml->ml_name, call_collective, METH_FASTCALL | METH_KEYWORDS);
    wrapped.definition.ml_doc = original.m_ml->ml_doc;
  }
  const auto wrapper = py::reinterpret_steal<py::object>(
      PyCFunction_NewEx(&wrapped.definition, original.m_self, original.m_module));
  PyObject* stored = wrapper ? PyInstanceMethod_New(wrapper.ptr()) : nullptr;
  if (stored == nullptr) {
    throw py::error_already_set();
  }
  return py::reinterpret_steal<py::object>(stored);
}

}  // namespace
}  // namespace collective_calls

void bind_collective_calls(py::module_& module) {
  module.def("watch_collectives", callbacks::watch_collectives);
  module.def("wrap_collective", collective_calls::wrap);
}

}  // namespace otelprof::python
