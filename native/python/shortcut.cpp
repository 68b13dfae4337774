// Stands in for `record_function` at torch's own call sites; `otelprof/hooks/shortcut.py` says why.
// It takes the class's vectorcall slot, which subclasses do not inherit and Python code cannot see, so
// torch.compile and TorchScript find the class as it was.
#include <algorithm>
#include <array>
#include <span>
#include <utility>

#include "live/tap.h"
#include "python/bindings.h"

namespace otelprof::python {
namespace {

// Guarded by the GIL, and never freed at exit.
struct Shortcut {
  py::object range_type;
  py::object construct_as_usual;
  py::tuple callers;
  py::tuple conditions;
};
Shortcut* shortcut = nullptr;

std::span<PyObject*> items_of(py::handle tuple) {
  return {PySequence_Fast_ITEMS(tuple.ptr()), static_cast<size_t>(PyTuple_GET_SIZE(tuple.ptr()))};
}

struct Range {
  PyObject base;
  PyObject* name;
  // Null unless the range is open. `name` owns it.
  const char* text;
};

Range& range_of(PyObject* object) { return *reinterpret_cast<Range*>(object); }

PyObject* make_range(PyObject* name) {
  PyObject* range = PyType_GenericAlloc(reinterpret_cast<PyTypeObject*>(shortcut->range_type.ptr()), 0);
  if (range != nullptr) {
    range_of(range).name = Py_NewRef(name);
  }
  return range;
}

PyObject* enter(PyObject* range, PyObject* /*unused*/) {
  const char* text = range_of(range).text = PyUnicode_AsUTF8(range_of(range).name);
  if (text == nullptr) {
    return nullptr;
  }
  tap::core().begin_user_range(reinterpret_cast<uintptr_t>(range), text, false);
  Py_RETURN_NONE;
}

void end_if_open(PyObject* range) {
  if (const char* text = std::exchange(range_of(range).text, nullptr); text != nullptr) {
    tap::core().end_user_range(reinterpret_cast<uintptr_t>(range), text);
  }
}

PyObject* leave(PyObject* range, PyObject* /*exception*/) {
  end_if_open(range);
  Py_RETURN_NONE;
}

// A debugger's `quit` can skip `__exit__`. torch's ranges end with their object too.
void destroy(PyObject* range) {
  end_if_open(range);
  Py_DECREF(range_of(range).name);
  PyTypeObject* type = Py_TYPE(range);
  type->tp_free(range);
  Py_DECREF(type);
}

py::object make_range_type() {
  static std::array<PyMethodDef, 3> methods{
      {{"__enter__", enter, METH_NOARGS, nullptr}, {"__exit__", leave, METH_VARARGS, nullptr}, {}}};
  std::array<PyType_Slot, 3> slots{
      {{Py_tp_dealloc, reinterpret_cast<void*>(destroy)}, {Py_tp_methods, methods.data()}, {}}};
  PyType_Spec spec{"otelprof._native.Range", sizeof(Range), 0,
                   Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots.data()};
  PyObject* type = PyType_FromSpec(&spec);
  if (type == nullptr) {
    throw py::error_already_set();
  }
  return py::reinterpret_steal<py::object>(type);
}

// By code, so that what torch.compile has rewritten is left alone.
bool called_by_torch() {
  PyFrameObject* frame = PyEval_GetFrame();
  if (frame == nullptr) {
    return false;
  }
  const auto code = py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(PyFrame_GetCode(frame)));
  return std::ranges::count(items_of(shortcut->callers), code.ptr()) != 0;
}

bool holds(PyObject* condition) {
  const std::span parts = items_of(condition);
  return py::getattr(parts[0], parts[1], py::none()).ptr() == parts[2];
}

bool may_take_shortcut() {
  return tap::listens_alone() && called_by_torch() &&
         std::ranges::all_of(items_of(py::tuple(shortcut->conditions)), holds);
}

// No destructor may be pending here: at exit, Python unwinds a daemon thread without its GIL.
PyObject* construct(PyObject* /*type*/, PyObject* const* arguments, size_t count, PyObject* keywords) {
  if (PyVectorcall_NARGS(count) == 1 && keywords == nullptr && PyUnicode_CheckExact(arguments[0]) &&
      may_take_shortcut()) {
    return make_range(arguments[0]);
  }
  return PyObject_Vectorcall(shortcut->construct_as_usual.ptr(), arguments, count, keywords);
}

vectorcallfunc& slot_of(const py::type& type) {
  return reinterpret_cast<PyTypeObject*>(type.ptr())->tp_vectorcall;
}

}  // namespace

void bind_shortcut(py::module_& module) {
  shortcut = new Shortcut;
  shortcut->range_type = make_range_type();
  module.def("open_shortcut",
             [](const py::type& type, const py::tuple& callers, const py::tuple& conditions) {
               if (slot_of(type) != nullptr) {
                 return;
               }
               // Made once, since another thread may be inside it.
               if (!shortcut->construct_as_usual) {
                 shortcut->construct_as_usual = py::type::of(type).attr("__call__").attr("__get__")(type);
               }
               shortcut->callers = callers;
               shortcut->conditions = conditions;
               slot_of(type) = construct;
             });
  module.def("close_shortcut", [](const py::type& type) {
    if (slot_of(type) == construct) {
      slot_of(type) = nullptr;
    }
  });
}

}  // namespace otelprof::python
