#include "python/model_calls.h"

#include <bit>
#include <map>
#include <optional>

#include "base/utf8.h"
#include "python/bindings.h"
#include "python/footprint.h"
#include "python/guard.h"
#include "python/module_paths.h"
#include "python/objects.h"
#include "python/padding.h"
#include "session/callbacks.h"

namespace otelprof::python {
namespace model_calls {
namespace {

// Guarded by the GIL, and never released. The slots stay wrapped after a stop, and then only forward.
struct Shared {
  PyTypeObject* module_class = nullptr;
  // The interpreter's own slot function, which looks up `__call__`.
  ternaryfunc call = nullptr;
  PyObject* is_grad_enabled = nullptr;
  PyObject* modules_key = nullptr;
  PyObject* parameters_key = nullptr;
  PyObject* training_key = nullptr;
  std::array<PyObject*, 2> wrapped_keys{};
  PyObject* shape_key = nullptr;
  PyTypeObject* tensor_class = nullptr;
  // A tuple of functions. If one gives a true value, asking a tensor for its shape would be seen or traced.
  PyObject* watchers = nullptr;
  PyObject* name_key = nullptr;
  // An `otelprof.hooks.model_steps.ModelSteps`, and the names of its methods.
  PyObject* steps_helper = nullptr;
  PyObject* place_key = nullptr;
  PyObject* fail_key = nullptr;
  // These are that object's attributes of the same names.
  PyObject* graph_task = nullptr;
  PyObject* is_no_request = nullptr;
  PyObject* may_have_parent = nullptr;
  uint64_t steps = 0;
  uint64_t measured_at = 0;
  bool last_was_training = true;
  bool has_trained = false;
  std::optional<bool> input_needs_gradient;
  // greenlet's `getcurrent`, once the job has imported it.
  PyObject* current_greenlet = nullptr;
} shared;

// The outermost call of a thread or a greenlet, and the step that it has begun.
struct Running {
  PyObject* model = nullptr;
  StepId step = 0;
};
constinit thread_local Running running;
constinit thread_local const void* running_greenlet = nullptr;

// A model may wait inside its call, and its thread then runs another greenlet.
void follow_greenlet() noexcept {
  if (shared.current_greenlet == nullptr) {
    return;
  }
  std::array<PyObject*, 3> error{};
  PyErr_Fetch(error.data(), &error[1], &error[2]);
  PyObject* current = PyObject_CallNoArgs(shared.current_greenlet);
  PyErr_Restore(error[0], error[1], error[2]);
  Py_XDECREF(current);
  if (current == nullptr || current == running_greenlet) {
    return;
  }
  static auto& waiting = *new std::map<const void*, Running>;  // NOLINT(bugprone-unhandled-exception-at-new)
  const void* last = std::exchange(running_greenlet, current);
  if (last == nullptr) {
    return;
  }
  if (running.model != nullptr) {
    waiting[last] = running;
    callbacks::notify_tracker(&StepTracker::take_turn, running.step, Turn::Awaits);
  }
  const auto resumed = waiting.extract(current);
  running = resumed ? resumed.mapped() : Running{};
  callbacks::notify_tracker(&StepTracker::take_turn, running.step, Turn::Resumes);
}

// The model inside torch.compile's or DDP's wrapper.
PyObject* unwrapped(PyObject* module) {
  for (PyObject* key : {shared.wrapped_keys[0], shared.wrapped_keys[1], shared.wrapped_keys[0]}) {
    PyObject* children = member(module, shared.modules_key);
    const bool has_one = children != nullptr && PyDict_Check(children) && PyDict_Size(children) == 1;
    PyObject* inner = has_one ? PyDict_GetItem(children, key) : nullptr;
    module = inner != nullptr && inner != Py_None ? inner : module;
  }
  return module;
}

// A loss or a transform is a module too.
bool is_model(PyObject* module) {
  return std::ranges::any_of(std::array{shared.modules_key, shared.parameters_key}, [&](PyObject* key) {
    PyObject* table = member(module, key);
    return table != nullptr && (!PyDict_Check(table) || PyDict_Size(table) != 0);
  });
}

// Borrowed, or null. A subclass is left alone, because its shape may be computed in Python.
PyObject* first_tensor(PyObject* value, int depth) {
  constexpr Py_ssize_t kMaxItems = 8;
  if (value == nullptr || Py_TYPE(value) == shared.tensor_class) {
    return value;
  }
  PyObject* found = nullptr;
  if (depth > 0 && (PyTuple_Check(value) || PyList_Check(value))) {
    for (Py_ssize_t at = 0; found == nullptr && at < std::min(PySequence_Fast_GET_SIZE(value), kMaxItems);
         ++at) {
      found = first_tensor(PySequence_Fast_GET_ITEM(value, at), depth - 1);
    }
  } else if (depth > 0 && PyDict_Check(value)) {
    PyObject* item = nullptr;
    for (Py_ssize_t at = 0;
         found == nullptr && at < kMaxItems && PyDict_Next(value, &at, nullptr, &item) != 0;) {
      found = first_tensor(item, depth - 1);
    }
  }
  return found;
}

// `questions` is a tuple of built-in functions. One that fails counts as true.
bool any_true(PyObject* questions) {
  for (Py_ssize_t at = 0; at < PyTuple_GET_SIZE(questions); ++at) {
    PyObject* answer = PyObject_CallNoArgs(PyTuple_GET_ITEM(questions, at));
    const bool is_true = answer == nullptr || PyObject_IsTrue(answer) != 0;
    Py_XDECREF(answer);
    if (is_true) {
      PyErr_Clear();
      return true;
    }
  }
  return false;
}

bool requires_grad(PyObject* tensor) {
  static PyObject* const key = PyUnicode_InternFromString("requires_grad");
  PyObject* answer =
      tensor != nullptr && !any_true(shared.watchers) ? PyObject_GetAttr(tensor, key) : nullptr;
  answer != nullptr ? Py_DECREF(answer) : PyErr_Clear();
  return answer == Py_True;
}

void add_sizes(ModelCall& call, PyObject* arguments, PyObject* keywords) {
  PyObject* tensor = first_tensor(arguments, 3);
  tensor = tensor != nullptr ? tensor : first_tensor(keywords, 2);
  if (call.with_grad && !shared.has_trained && !shared.input_needs_gradient) {
    shared.input_needs_gradient = requires_grad(tensor);
  }
  PyObject* shape =
      tensor != nullptr && !any_true(shared.watchers) ? PyObject_GetAttr(tensor, shared.shape_key) : nullptr;
  for (Py_ssize_t at = 0; shape != nullptr && PyTuple_Check(shape) && at < PyTuple_GET_SIZE(shape); ++at) {
    PyObject* item = PyTuple_GET_ITEM(shape, at);
    const int64_t size = PyLong_CheckExact(item) ? PyLong_AsLongLong(item) : 0;
    if (call.dimensions < call.sizes.size()) {
      call.sizes[call.dimensions++] = size;
    } else {
      call.sizes.back() *= size;
    }
  }
  Py_XDECREF(shape);
  // A nested tensor has no shape.
  PyErr_Clear();
}

ModelCall describe(PyObject* module) {
  PyObject* model = unwrapped(module);
  // A TorchScript module keeps its mode in C++.
  PyObject* mode = member(model, shared.training_key);
  PyObject* with_grad = PyObject_CallNoArgs(shared.is_grad_enabled);
  const ModelCall call{reinterpret_cast<uintptr_t>(model), with_grad != Py_False,
                       mode != nullptr ? mode == Py_True : !callbacks::in_eval_mode()};
  with_grad != nullptr ? Py_DECREF(with_grad) : PyErr_Clear();
  return call;
}

// The step that a call has begun, or has joined.
struct CallStep {
  StepId id = 0;
  bool is_own = false;
  // One of the job's, from a signal handler or another thread.
  bool has_exception = false;
};

bool is_outside_steps() {
  const std::shared_ptr<StepTracker> tracker = callbacks::tracker();
  return tracker && !tracker->thread_trains() && tracker->running_step() == 0;
}

// Hugging Face's models know where they were loaded from.
std::string name_of(PyObject* model) {
  PyObject* name = member(model, shared.name_key);
  const bool is_named = name != nullptr && PyUnicode_Check(name) && PyUnicode_GetLength(name) != 0;
  return is_named ? utf8_of(name) : Py_TYPE(model)->tp_name;
}

// `place` is what `ModelSteps.place` has answered.
CallStep enter_step(PyObject* place, PyObject* module, const ModelCall& call) noexcept {
  CallStep step;
  try {
    const std::shared_ptr<StepTracker> tracker = callbacks::tracker();
    if (!tracker) {
      return step;
    }
    if (PyLong_Check(place)) {
      step.id = PyLong_AsUnsignedLongLong(place);
      tracker->take_turn(step.id, Turn::Joins);
    } else {
      constexpr size_t kMaxNameBytes = 256;
      step.id = tracker->begin_found("infer", span_context_of(place), call);
      step.is_own = step.id != 0;
      PyObject* model = unwrapped(module);
      Recorder::emit(StepModel{step.id, reinterpret_cast<uintptr_t>(model)},
                     first_bytes(name_of(model), kMaxNameBytes));
    }
    callbacks::share_dispatch_state();
  } catch (const std::exception&) {
    Recorder::emit(Gap{1});
  }
  return step;
}

// A backward pass may run a model again, on a thread of autograd's.
bool is_in_graph_task() {
  PyObject* task = PyObject_CallNoArgs(shared.graph_task);
  const bool is_in_one = task == nullptr || PyLong_AsLong(task) != -1;
  Py_XDECREF(task);
  PyErr_Clear();
  return is_in_one;
}

CallStep find_step(PyObject* module, const ModelCall& call) {
  if (shared.steps_helper == nullptr || callbacks::is_compiling() || !is_outside_steps() ||
      is_in_graph_task() || any_true(shared.is_no_request)) {
    return {};
  }
  // Only Python can ask OpenTelemetry for the current span.
  PyObject* place = any_true(shared.may_have_parent) && shared.steps_helper != nullptr
                        ? call_guarded(shared.place_key, {shared.steps_helper})
                        : Py_NewRef(Py_None);
  const CallStep step = place != nullptr ? enter_step(place, module, call) : CallStep{.has_exception = true};
  Py_XDECREF(place);
  if (step.id != 0) {
    keep_watching();
  }
  return step;
}

// The call's exception stays set, unless another of the job's arrives meanwhile.
void end_step(const CallStep& step) {
  PyObject* type = nullptr;
  PyObject* error = nullptr;
  PyObject* stack = nullptr;
  PyErr_Fetch(&type, &error, &stack);
  if (type != nullptr && step.is_own && shared.steps_helper != nullptr) {
    PyErr_NormalizeException(&type, &error, &stack);
    PyObject* id = PyLong_FromUnsignedLongLong(step.id);
    Py_XDECREF(call_guarded(shared.fail_key, {shared.steps_helper, id != nullptr ? id : Py_None, error,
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
    footprint::measure();
    callbacks::notify_tracker(&StepTracker::end_marked, step.id);
  } else {
    callbacks::notify_tracker(&StepTracker::take_turn, step.id, Turn::Leaves);
  }
  PyErr_Restore(type, error, stack);
}

// In a deep step, each call is a range.
PyObject* call_in_range(PyObject* module, PyObject* arguments, PyObject* keywords, PyObject* model) {
  const bool is_range = callbacks::deep() && callbacks::awake() && !callbacks::is_compiling();
  const uint64_t token = is_range ? module_paths::begin_call(module, model) : 0;
  if (model != nullptr) {
    callbacks::pass_module_edge();
  }
  PyObject* result = shared.call(module, arguments, keywords);
  if (model != nullptr) {
    callbacks::pass_module_edge();
  }
  if (token != 0 && callbacks::connected()) {
    Recorder::emit(RangeEnd{token, true});
  }
  return result;
}

// No destructor may be pending here: at exit, Python unwinds a daemon thread without its GIL.
PyObject* call_module(PyObject* module, PyObject* arguments, PyObject* keywords) {
  follow_greenlet();
  if (running.model != nullptr || !callbacks::connected() || !is_model(module)) {
    return call_in_range(module, arguments, keywords, running.model);
  }
  callbacks::wake();
  ModelCall call = describe(module);
  add_sizes(call, arguments, keywords);
  shared.last_was_training = call.training;
  const StepTracker* session = callbacks::tracker().get();
  const bool may_train = call.with_grad && callbacks::has_run_backward();
  const CallStep step = may_train ? CallStep{} : find_step(module, call);
  if (step.has_exception) {
    return nullptr;
  }
  // If the drain thread could not be started, calls would only fill the rings.
  const bool is_recorded = callbacks::awake();
  if (is_recorded) {
    callbacks::call_model(call, step.is_own);
  }
  if (!shared.has_trained) {
    footprint::note_model(module);
  }
  if (is_recorded && callbacks::deep()) {
    padding::note_arguments(arguments, keywords);
    // The last step's gradients may still be there.
    if (std::exchange(shared.measured_at, shared.steps) != shared.steps && call.with_grad) {
      footprint::measure();
    }
  }
  running = {module, step.is_own ? step.id : 0};
  PyObject* result = call_in_range(module, arguments, keywords, nullptr);
  follow_greenlet();
  running = {};
  if (is_recorded && callbacks::connected()) {
    Recorder::emit(ModelReturn{call.with_grad && !may_train && result != nullptr &&
                               requires_grad(first_tensor(result, 2))});
    if (!step.is_own) {
      callbacks::notify_tracker(&StepTracker::reached, Edge::PhaseChanges);
    }
  }
  // A later session may have given the same id to another step.
  if (step.id != 0 && session == callbacks::tracker().get()) {
    end_step(step);
  }
  return result;
}

void watch(PyTypeObject* type) {
  if (type->tp_call == shared.call) {
    type->tp_call = call_module;
  }
}

void watch_with_subclasses(py::handle type, py::handle subclasses_of) {
  watch(reinterpret_cast<PyTypeObject*>(type.ptr()));
  for (const py::handle subclass : subclasses_of(type)) {
    watch_with_subclasses(subclass, subclasses_of);
  }
}

void watch_all_classes() {
  try {
    if (shared.module_class != nullptr) {
      watch_with_subclasses(reinterpret_cast<PyObject*>(shared.module_class),
                            py::handle(reinterpret_cast<PyObject*>(&PyType_Type)).attr("__subclasses__"));
    }
  } catch (const py::error_already_set&) {  // NOLINT(bugprone-empty-catch)
    // Python is out of memory. A later step tries again.
  }
}

void install(const py::type& module_class, const py::object& is_grad_enabled, const py::type& tensor_class,
             const py::tuple& watchers) {
  auto* type = reinterpret_cast<PyTypeObject*>(module_class.ptr());
  if (shared.module_class == nullptr && type->tp_call != nullptr) {
    const auto key = PyUnicode_InternFromString;
    shared = {type,
              type->tp_call,
              is_grad_enabled.inc_ref().ptr(),
              key("_modules"),
              key("_parameters"),
              key("training"),
              {key("_orig_mod"), key("module")},
              key("shape"),
              reinterpret_cast<PyTypeObject*>(tensor_class.ptr()),
              watchers.inc_ref().ptr(),
              key("name_or_path"),
              nullptr,
              key("place"),
              key("fail")};
  }
  module_paths::forget();
  shared.steps = 0;
  shared.last_was_training = true;
  shared.has_trained = false;
  shared.input_needs_gradient.reset();
  watch_all_classes();
}

}  // namespace

bool is_plain_tensor(PyObject* value) {
  return Py_TYPE(value) == shared.tensor_class && !any_true(shared.watchers);
}

void watch_class_of(PyObject* module) { watch(Py_TYPE(module)); }

void keep_watching(bool now) {
  // Looking through all classes takes a few hundred microseconds.
  constexpr uint64_t kFirstSteps = 2;
  constexpr uint64_t kPeriod = 256;
  shared.steps += now ? 0 : 1;
  if (now || shared.steps <= kFirstSteps || shared.steps % kPeriod == 0 ||
      (shared.module_class != nullptr && shared.module_class->tp_call == shared.call)) {
    watch_all_classes();
  }
}

void note_training() { shared.has_trained = true; }
bool take_input_needs_gradient() { return std::exchange(shared.input_needs_gradient, {}).value_or(false); }

bool last_was_training() { return shared.last_was_training; }

}  // namespace model_calls

void bind_model_calls(py::module_& module) {
  using namespace model_calls;
  module.def("watch_model_calls", install);
  module.def("watch_class_of", [](py::handle model) { watch_class_of(model.ptr()); });
  module.def("find_steps_with", [](const py::object& helper) {
    // Another thread may be reading the last ones, so none is released.
    if (!helper.is_none()) {
      shared.graph_task = py::object(helper.attr("graph_task")).release().ptr();
      shared.is_no_request = py::tuple(helper.attr("is_no_request")).release().ptr();
      shared.may_have_parent = py::tuple(helper.attr("may_have_parent")).release().ptr();
    }
    Py_XSETREF(shared.steps_helper, helper.is_none() ? nullptr : helper.inc_ref().ptr());
  });
  module.def("in_model_call", [] {
    follow_greenlet();
    return running.model != nullptr;
  });
  module.def("follow_greenlets",
             [](const py::object& get_current) { shared.current_greenlet = get_current.inc_ref().ptr(); });
  module.def("switch_mode", [](py::handle model, bool training) {
    if (shared.module_class != nullptr && PyObject_TypeCheck(model.ptr(), shared.module_class) != 0) {
      watch(Py_TYPE(model.ptr()));
      callbacks::switch_mode({reinterpret_cast<uintptr_t>(unwrapped(model.ptr())), training});
    }
  });
}

}  // namespace otelprof::python
