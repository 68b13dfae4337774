// Surrounds otelprof's own Python where it runs on one of the job's threads. It lends that thread some more
// levels of recursion, so that a job near its limit does not fail in our frames, and it counts the time.
//
// Such Python runs only where an exception can pass straight on to the job's own call.
#pragma once

#include <Python.h>

#include <initializer_list>

#include "record/own_time.h"

namespace otelprof::python {

// A loan has no destructor: at exit, Python unwinds a daemon thread without its GIL.
class Loan {
 public:
  void begin();
  void end();

 private:
  PyThreadState* thread_ = nullptr;
  bool is_lent_ = false;
  own_time::LongSection timed_;
};

// Calls a method of the first argument, with the GIL. Null if it raised, and the exception is then the job's.
PyObject* call_guarded(PyObject* method, std::initializer_list<PyObject*> arguments);

}  // namespace otelprof::python
