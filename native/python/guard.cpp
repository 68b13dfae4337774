#include "python/guard.h"

#include <csignal>

#include "python/bindings.h"
#include "python/layout.h"

namespace otelprof::python {
namespace {

constexpr int kLentLevels = 100;

// A context manager with no Python of its own, so that no exception can arrive between it and its block.
struct Guard {
  Guard(py::object on_error, py::object subject)
      : on_error(std::move(on_error)), subject(std::move(subject)) {}
  ~Guard() { loan.end(); }
  Guard(const Guard&) = delete;
  Guard& operator=(const Guard&) = delete;

  bool exit(py::handle /*kind*/, py::handle error, py::handle /*stack*/) {
    PyObject* handled =
        error.is_none() ? Py_NewRef(Py_False)
                        : PyObject_CallFunctionObjArgs(on_error.ptr(), subject.ptr(), error.ptr(), nullptr);
    loan.end();
    if (handled == nullptr) {
      throw py::error_already_set();
    }
    return py::reinterpret_steal<py::object>(handled).ptr() == Py_True;
  }

  py::object on_error;
  py::object subject;
  Loan loan;
};

}  // namespace

void Loan::begin() {
  thread_ = PyThreadState_Get();
  is_lent_ = layout::add_recursion_levels(kLentLevels);
  timed_.begin(own_time::Account::Fixed);
}

void Loan::end() {
  if (std::exchange(thread_, nullptr) != PyThreadState_Get()) {
    return;
  }
  timed_.end();
  if (is_lent_) {
    layout::add_recursion_levels(-kLentLevels);
  }
}

PyObject* call_guarded(PyObject* method, std::initializer_list<PyObject*> arguments) {
  // While it runs, another thread may stop the session and let go of the object.
  PyObject* self = Py_NewRef(*arguments.begin());
  Loan loan;
  loan.begin();
  PyObject* result = PyObject_VectorcallMethod(method, arguments.begin(), arguments.size(), nullptr);
  loan.end();
  Py_DECREF(self);
  return result;
}

void bind_guard(py::module_& module) {
  py::class_<Guard>(module, "Guard")
      .def(py::init<py::object, py::object>())
      .def("__enter__", [](Guard& guard) { guard.loan.begin(); })
      .def("__exit__", &Guard::exit);

  // Python discards an exception that arrives in a handler of `os.register_at_fork`.
  static sigset_t before;
  module.def("hold_signals", [] {
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
  });
  module.def("release_signals", [] { pthread_sigmask(SIG_SETMASK, &before, nullptr); });
}

}  // namespace otelprof::python
