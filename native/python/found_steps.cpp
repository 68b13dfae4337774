#include "python/found_steps.h"

#include "base/utf8.h"
#include "python/bindings.h"
#include "python/footprint.h"
#include "python/guard.h"
#include "python/model_facts.h"
#include "session/callbacks.h"

namespace otelprof::python::found_steps {
namespace {

// Guarded by the GIL.
struct Shared {
  // An `otelprof.hooks.model_steps.ModelSteps`.
  PyObject* steps_helper = nullptr;
  // The helper's attributes of the same names. Another thread may be reading those of an earlier helper, so
  // none is released.
  PyObject* graph_task = nullptr;
  PyObject* is_no_request = nullptr;
  PyObject* may_have_parent = nullptr;
} shared;

// `place` is what `ModelSteps.place` has answered.
CallStep enter_step(PyObject* place, PyObject* module, const ModelCall& call) noexcept {
  CallStep step;
  try {
    const std::shared_ptr<StepTracker> tracker = callbacks::tracker();
    if (!tracker) {
      return step;
    }
    step.session = tracker.get();
    if (PyLong_Check(place)) {
      step.id = PyLong_AsUnsignedLongLong(place);
      tracker->take_turn(step.id, Turn::Joins);
    } else {
      constexpr size_t kMaxNameBytes = 256;
      step.id = tracker->begin_found("infer", span_context_of(place), call);
      step.is_own = step.id != 0;
      PyObject* model = model_facts::unwrapped(module);
      Recorder::emit(StepModel{step.id, reinterpret_cast<uintptr_t>(model)},
                     first_bytes(model_facts::name_of(model), kMaxNameBytes));
    }
    callbacks::share_dispatch_state();
  } catch (const std::exception&) {
    Recorder::emit(Gap{1});
  }
  return step;
}

}  // namespace

void find_with(const py::object& helper) {
  if (!helper.is_none()) {
    shared.graph_task = py::object(helper.attr("graph_task")).release().ptr();
    shared.is_no_request = py::tuple(helper.attr("is_no_request")).release().ptr();
    shared.may_have_parent = py::tuple(helper.attr("may_have_parent")).release().ptr();
  }
  Py_XSETREF(shared.steps_helper, helper.is_none() ? nullptr : helper.inc_ref().ptr());
}

bool is_in_graph_task() {
  if (shared.graph_task == nullptr) {
    return true;
  }
  PyObject* task = PyObject_CallNoArgs(shared.graph_task);
  const bool is_in_one = task == nullptr || PyLong_AsLong(task) != -1;
  Py_XDECREF(task);
  PyErr_Clear();
  return is_in_one;
}

bool may_begin(const ModelCall& call, uint32_t calls) {
  const std::shared_ptr<StepTracker> tracker = callbacks::tracker();
  return tracker && tracker->may_begin_step(call, calls);
}

CallStep enter(PyObject* module, const ModelCall& call) {
  static PyObject* const find_place = PyUnicode_InternFromString("place");
  // A backward pass may run a model again, on a thread of autograd's.
  if (shared.steps_helper == nullptr || callbacks::is_compiling() || is_in_graph_task() ||
      model_facts::any_true(shared.is_no_request)) {
    return {};
  }
  // Only Python can ask OpenTelemetry for the current span.
  PyObject* place = model_facts::any_true(shared.may_have_parent) && shared.steps_helper != nullptr
                        ? call_guarded(find_place, {shared.steps_helper})
                        : Py_NewRef(Py_None);
  const CallStep step = place != nullptr ? enter_step(place, module, call) : CallStep{.has_exception = true};
  Py_XDECREF(place);
  return step;
}

void leave(const CallStep& step) {
  static PyObject* const fail = PyUnicode_InternFromString("fail");
  if (step.session != callbacks::tracker().get()) {
    return;
  }
  PyObject* type = nullptr;
  PyObject* error = nullptr;
  PyObject* stack = nullptr;
  PyErr_Fetch(&type, &error, &stack);
  if (type != nullptr && step.is_own && shared.steps_helper != nullptr) {
    PyErr_NormalizeException(&type, &error, &stack);
    PyObject* id = PyLong_FromUnsignedLongLong(step.id);
    Py_XDECREF(call_guarded(fail, {shared.steps_helper, id != nullptr ? id : Py_None, error,
                                   stack != nullptr ? stack : Py_None}));
    Py_XDECREF(id);
    if (PyErr_Occurred() != nullptr) {
      Py_DECREF(type);
      Py_XDECREF(error);
      Py_XDECREF(stack);
      PyErr_Fetch(&type, &error, &stack);
    }
  }
  if (step.is_own) {
    footprint::measure(footprint::Occasion::StepEnd);
    callbacks::notify_tracker(&StepTracker::end_marked, step.id);
  } else {
    callbacks::notify_tracker(&StepTracker::take_turn, step.id, Turn::Leaves);
  }
  PyErr_Restore(type, error, stack);
}

}  // namespace otelprof::python::found_steps
