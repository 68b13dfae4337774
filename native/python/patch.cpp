#include "python/patch.h"

#include <structmember.h>

#include <array>

#include "python/bindings.h"
#include "python/guard.h"

namespace otelprof::python {
namespace patch {
namespace {

struct Patch {
  PyObject_HEAD vectorcallfunc vectorcall;
  PyObject* original;
  NativeHook native_hook;
  // A hook written in Python. It is null once it has been switched off.
  PyObject* hook;
  // Takes an exception from that hook, and says whether to keep it from the job.
  PyObject* on_fault;
  // A dict of the attributes that are not the original's.
  PyObject* own_attributes;
  PyObject* weak_references;
  // As a class attribute, it becomes a method of the instances.
  bool binds;
};

Patch& patch_of(PyObject* self) { return *reinterpret_cast<Patch*>(self); }

// An exception that has been taken from the thread. All three are null if there was none.
struct Raised {
  PyObject* type = nullptr;
  PyObject* error = nullptr;
  PyObject* stack = nullptr;

  static Raised take() {
    Raised raised;
    PyErr_Fetch(&raised.type, &raised.error, &raised.stack);
    PyErr_NormalizeException(&raised.type, &raised.error, &raised.stack);
    if (raised.stack != nullptr) {
      PyException_SetTraceback(raised.error, raised.stack);
    }
    return raised;
  }
  void restore() const { PyErr_Restore(type, error, stack); }
  void drop() const {
    Py_XDECREF(type);
    Py_XDECREF(error);
    Py_XDECREF(stack);
  }
};

// The hook has raised. False if the exception is the job's own, which then stays set.
bool contain_fault(Patch& patch) {
  const Raised fault = Raised::take();
  // The arguments did not fit the hook. The original says what is wrong with them, if anything is.
  if (fault.stack == nullptr && fault.type == PyExc_TypeError) {
    fault.drop();
    return true;
  }
  PyObject* answer = PyObject_CallOneArg(patch.on_fault, fault.error);
  const bool is_contained = answer == Py_True;
  if (is_contained) {
    Py_CLEAR(patch.hook);
  }
  answer == nullptr || is_contained ? fault.drop() : fault.restore();
  Py_XDECREF(answer);
  return is_contained;
}

// A hook that is a generator, while it waits for the original.
struct Suspended {
  PyObject* generator = nullptr;
  // None, or the positional and keyword arguments that replace those of the call.
  PyObject* yielded = nullptr;
};

// False if an exception of the job's has arrived.
bool run_hook_before(Patch& patch, const Call& call, Suspended& suspended) {
  PyObject* hook = Py_NewRef(patch.hook);
  PyObject* begun = PyObject_Vectorcall(hook, call.arguments, call.flagged_count, call.keyword_names);
  Py_DECREF(hook);
  bool has_raised = begun == nullptr;
  if (begun != nullptr && PyGen_CheckExact(begun)) {
    PyObject* yielded = nullptr;
    const PySendResult state = PyIter_Send(begun, Py_None, &yielded);
    if (state == PYGEN_NEXT) {
      suspended = {begun, yielded};
      return true;
    }
    has_raised = state == PYGEN_ERROR;
    Py_XDECREF(yielded);
  }
  Py_XDECREF(begun);
  return !has_raised || contain_fault(patch);
}

// Takes the original's result, and gives the one for the job. The generator is sent the original's exception
// as a value, so that it can neither swallow it nor add to its traceback.
PyObject* run_hook_after(Patch& patch, PyObject* generator, PyObject* result) {
  const Raised raised = result == nullptr ? Raised::take() : Raised{};
  PyObject* outcome =
      PyTuple_Pack(2, result != nullptr ? result : Py_None, raised.error != nullptr ? raised.error : Py_None);
  PyObject* returned = nullptr;
  const bool has_raised = outcome == nullptr || PyIter_Send(generator, outcome, &returned) == PYGEN_ERROR;
  Py_XDECREF(outcome);
  if (has_raised && !contain_fault(patch)) {
    raised.drop();
    Py_XDECREF(result);
    return nullptr;
  }
  if (result == nullptr) {
    raised.restore();
  } else if (returned != nullptr && returned != Py_None) {
    std::swap(result, returned);
  }
  Py_XDECREF(returned);
  return result;
}

PyObject* call_with_hook(Patch& patch, const Call& call) {
  Suspended suspended;
  Loan loan;
  loan.begin();
  const bool goes_on = run_hook_before(patch, call, suspended);
  loan.end();
  if (suspended.generator == nullptr) {
    return goes_on ? call.run() : nullptr;
  }
  PyObject* result = PyTuple_CheckExact(suspended.yielded)
                         ? PyObject_Call(call.original, PyTuple_GET_ITEM(suspended.yielded, 0),
                                         PyTuple_GET_ITEM(suspended.yielded, 1))
                         : call.run();
  loan.begin();
  result = run_hook_after(patch, suspended.generator, result);
  loan.end();
  Py_DECREF(suspended.yielded);
  Py_DECREF(suspended.generator);
  return result;
}

PyObject* call_patch(PyObject* self, PyObject* const* arguments, size_t flagged_count,
                     PyObject* keyword_names) {
  Patch& patch = patch_of(self);
  const Call call{patch.original, arguments, flagged_count, keyword_names};
  // The call may undo the patch, and so drop the last reference to it.
  Py_INCREF(self);
  PyObject* result = patch.native_hook != nullptr ? patch.native_hook(call)
                     : patch.hook != nullptr      ? call_with_hook(patch, call)
                                                  : call.run();
  Py_DECREF(self);
  return result;
}

PyObject* bind(PyObject* self, PyObject* instance, PyObject* /*owner*/) {
  const bool is_method = patch_of(self).binds && instance != nullptr && instance != Py_None;
  return is_method ? PyMethod_New(self, instance) : Py_NewRef(self);
}

// `__class__` is the original's too, so `isinstance` and `inspect` take a patch for a function.
PyObject* get_attribute(PyObject* self, PyObject* name) {
  const Patch& patch = patch_of(self);
  if (PyObject* own = PyDict_GetItem(patch.own_attributes, name)) {
    return Py_NewRef(own);
  }
  const bool leads_to_a_call = PyUnicode_CompareWithASCIIString(name, "__call__") == 0 ||
                               (patch.binds && PyUnicode_CompareWithASCIIString(name, "__get__") == 0);
  return leads_to_a_call ? PyObject_GenericGetAttr(self, name) : PyObject_GetAttr(patch.original, name);
}

int set_attribute(PyObject* self, PyObject* name, PyObject* value) {
  return PyObject_SetAttr(patch_of(self).original, name, value);
}

PyObject* represent(PyObject* self) { return PyObject_Repr(patch_of(self).original); }

int traverse(PyObject* self, visitproc visit, void* arg) {
  const Patch& patch = patch_of(self);
  for (PyObject* held : {reinterpret_cast<PyObject*>(Py_TYPE(self)), patch.original, patch.hook,
                         patch.on_fault, patch.own_attributes}) {
    Py_VISIT(held);
  }
  return 0;
}

// The other members stay until the end, as in a tuple. Any cycle through them has a dict or a cell to clear.
int switch_off(PyObject* self) {
  Py_CLEAR(patch_of(self).hook);
  return 0;
}

void destroy(PyObject* self) {
  const Patch& patch = patch_of(self);
  PyTypeObject* type = Py_TYPE(self);
  PyObject_GC_UnTrack(self);
  if (patch.weak_references != nullptr) {
    PyObject_ClearWeakRefs(self);
  }
  for (PyObject* held : {patch.original, patch.hook, patch.on_fault, patch.own_attributes}) {
    Py_XDECREF(held);
  }
  type->tp_free(self);
  Py_DECREF(type);
}

PyObject* create(PyTypeObject* type, PyObject* arguments, PyObject* /*keywords*/) {
  PyObject* original = nullptr;
  PyObject* hook = nullptr;
  PyObject* on_fault = nullptr;
  PyObject* own_attributes = nullptr;
  int binds = 0;
  if (PyArg_ParseTuple(arguments, "OOOO!p", &original, &hook, &on_fault, &PyDict_Type, &own_attributes,
                       &binds) == 0) {
    return nullptr;
  }
  PyObject* self = type->tp_alloc(type, 0);
  if (self != nullptr) {
    Patch& patch = patch_of(self);
    patch.vectorcall = call_patch;
    patch.original = Py_NewRef(original);
    if (PyCapsule_CheckExact(hook)) {
      patch.native_hook = reinterpret_cast<NativeHook>(PyCapsule_GetPointer(hook, nullptr));
    } else {
      patch.hook = Py_NewRef(hook);
    }
    patch.on_fault = Py_NewRef(on_fault);
    patch.own_attributes = Py_NewRef(own_attributes);
    patch.binds = binds != 0;
  }
  return self;
}

template <class Function>
PyType_Slot slot(int number, Function* function) {
  return {number, reinterpret_cast<void*>(function)};
}

py::object make_type() {
  static std::array members{
      PyMemberDef{"__vectorcalloffset__", T_PYSSIZET, offsetof(Patch, vectorcall), READONLY},
      PyMemberDef{"__weaklistoffset__", T_PYSSIZET, offsetof(Patch, weak_references), READONLY},
      PyMemberDef{}};
  std::array slots{slot(Py_tp_new, create),
                   slot(Py_tp_dealloc, destroy),
                   slot(Py_tp_traverse, traverse),
                   slot(Py_tp_clear, switch_off),
                   slot(Py_tp_call, PyVectorcall_Call),
                   slot(Py_tp_descr_get, bind),
                   slot(Py_tp_getattro, get_attribute),
                   slot(Py_tp_setattro, set_attribute),
                   slot(Py_tp_repr, represent),
                   slot(Py_tp_members, members.data()),
                   PyType_Slot{}};
  PyType_Spec spec{
      "otelprof._native.Patch", sizeof(Patch), 0,
      Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_HAVE_VECTORCALL | Py_TPFLAGS_IMMUTABLETYPE,
      slots.data()};
  auto type = py::reinterpret_steal<py::object>(PyType_FromSpec(&spec));
  if (!type) {
    throw py::error_already_set();
  }
  return type;
}

}  // namespace
}  // namespace patch

py::capsule as_python_object(NativeHook hook) { return py::capsule(reinterpret_cast<void*>(hook)); }

void bind_patch(py::module_& module) {
  module.attr("Patch") = patch::make_type();
  module.def("switch_off", [](py::handle patched) {
    if (Py_TYPE(patched.ptr())->tp_clear == patch::switch_off) {
      patch::switch_off(patched.ptr());
    }
  });
}

}  // namespace otelprof::python
