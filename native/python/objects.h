// Looks at the job's objects without running any Python, so that no exception of the job's can arrive here.
// All of these need the GIL.
#pragma once

#include <pybind11/pybind11.h>

namespace otelprof::python {

// Borrowed, or null. It reads the object's `__dict__`.
inline PyObject* member(PyObject* object, PyObject* key) {
  PyObject* members = PyObject_GenericGetDict(object, nullptr);
  if (members == nullptr) {
    PyErr_Clear();
    return nullptr;
  }
  Py_DECREF(members);
  return PyDict_GetItem(members, key);
}

// Calls `visit(key, value)` for each item whose value is not None. Anything but a dict has no items.
template <class Visit>
void for_each_item(PyObject* table, Visit visit) {
  const auto held = pybind11::reinterpret_borrow<pybind11::object>(table);
  PyObject* key = nullptr;
  PyObject* value = nullptr;
  for (Py_ssize_t at = 0; held && PyDict_Check(table) && PyDict_Next(table, &at, &key, &value) != 0;) {
    if (value != Py_None) {
      visit(pybind11::reinterpret_borrow<pybind11::object>(key),
            pybind11::reinterpret_borrow<pybind11::object>(value));
    }
  }
}

// A weak reference with no callback. Python would discard an exception that arrived in one.
class Weak {
 public:
  Weak() = default;
  explicit Weak(pybind11::handle object) : reference_(object) {}

  // None once the object has gone.
  [[nodiscard]] pybind11::object get() const {
    if (!reference_) {
      return pybind11::none();
    }
#if PY_VERSION_HEX >= 0x030D0000
    PyObject* object = nullptr;
    return PyWeakref_GetRef(reference_.ptr(), &object) == 1
               ? pybind11::reinterpret_steal<pybind11::object>(object)
               : pybind11::none();
#else
    return pybind11::reinterpret_borrow<pybind11::object>(PyWeakref_GetObject(reference_.ptr()));
#endif
  }

 private:
  pybind11::weakref reference_;
};

}  // namespace otelprof::python
