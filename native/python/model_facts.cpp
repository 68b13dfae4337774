#include "python/model_facts.h"

#include <algorithm>
#include <array>
#include <utility>

#include "python/bindings.h"
#include "python/objects.h"
#include "session/callbacks.h"

namespace otelprof::python::model_facts {
namespace {

// Guarded by the GIL, and never released.
struct Shared {
  PyObject* is_grad_enabled = nullptr;
  PyTypeObject* tensor_class = nullptr;
  PyObject* watchers = nullptr;
  PyObject* modules_key = nullptr;
  PyObject* parameters_key = nullptr;
  PyObject* training_key = nullptr;
  std::array<PyObject*, 2> wrapped_keys{};
  PyObject* shape_key = nullptr;
  PyObject* name_key = nullptr;
} shared;

bool has_members(PyObject* module, PyObject* key) {
  PyObject* table = member(module, key);
  return table != nullptr && (!PyDict_Check(table) || PyDict_GET_SIZE(table) != 0);
}

}  // namespace

void learn_from_torch(const py::object& is_grad_enabled, const py::type& tensor_class,
                      const py::tuple& watchers) {
  if (shared.tensor_class == nullptr) {
    const auto key = PyUnicode_InternFromString;
    shared = {.is_grad_enabled = is_grad_enabled.inc_ref().ptr(),
              .tensor_class = reinterpret_cast<PyTypeObject*>(tensor_class.ptr()),
              .watchers = watchers.inc_ref().ptr(),
              .modules_key = key("_modules"),
              .parameters_key = key("_parameters"),
              .training_key = key("training"),
              .wrapped_keys = {key("_orig_mod"), key("module")},
              .shape_key = key("shape"),
              .name_key = key("name_or_path")};
  }
}

bool is_model(PyObject* module) {
  return has_members(module, shared.modules_key) || has_members(module, shared.parameters_key);
}

PyObject* unwrapped(PyObject* module) {
  for (PyObject* key : {shared.wrapped_keys[0], shared.wrapped_keys[1], shared.wrapped_keys[0]}) {
    PyObject* children = member(module, shared.modules_key);
    if (children == nullptr || !PyDict_Check(children) || PyDict_GET_SIZE(children) != 1) {
      break;
    }
    PyObject* inner = PyDict_GetItem(children, key);
    module = inner != nullptr && inner != Py_None ? inner : module;
  }
  return module;
}

// Hugging Face's models know where they were loaded from.
std::string name_of(PyObject* model) {
  PyObject* name = member(model, shared.name_key);
  const bool is_named = name != nullptr && PyUnicode_Check(name) && PyUnicode_GetLength(name) != 0;
  return is_named ? utf8_of(name) : Py_TYPE(model)->tp_name;
}

bool is_grad_enabled() {
  PyObject* answer = PyObject_CallNoArgs(shared.is_grad_enabled);
  answer != nullptr ? Py_DECREF(answer) : PyErr_Clear();
  return answer != Py_False;
}

ModelCall describe(PyObject* module) {
  PyObject* model = unwrapped(module);
  // A TorchScript module keeps its mode in C++.
  PyObject* mode = member(model, shared.training_key);
  return {.module = reinterpret_cast<uintptr_t>(model),
          .with_grad = is_grad_enabled(),
          .training = mode != nullptr ? mode == Py_True : !callbacks::in_eval_mode()};
}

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

void add_sizes(ModelCall& call, PyObject* tensor) {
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

bool holds_indices(PyObject* tensor) {
  static PyObject* const key = PyUnicode_InternFromString("dtype");
  // torch has one object for each type, which is never freed.
  static PyObject* last_type = nullptr;
  static bool last_answer = false;
  PyObject* type = PyObject_GetAttr(tensor, key);
  if (type != nullptr && std::exchange(last_type, type) != type) {
    // `PyObject_Repr` would run signal handlers, whose exceptions must not be cleared here.
    PyObject* name = Py_TYPE(type)->tp_repr(type);
    last_answer = name != nullptr && (PyUnicode_CompareWithASCIIString(name, "torch.int64") == 0 ||
                                      PyUnicode_CompareWithASCIIString(name, "torch.int32") == 0);
    Py_XDECREF(name);
  }
  Py_XDECREF(type);
  PyErr_Clear();
  return type != nullptr && last_answer;
}

bool is_plain_tensor(PyObject* value) {
  return Py_TYPE(value) == shared.tensor_class && !any_true(shared.watchers);
}

}  // namespace otelprof::python::model_facts
