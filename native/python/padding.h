// Counts the padding in batches of tokens. It reads only tensors in the host's memory, and runs no op.
#pragma once

#include <Python.h>

namespace otelprof::python::padding {

// Both need the GIL. A model's arguments count only in a job whose `DataLoader` gives no tokens.
void note_fetched(PyObject* batch) noexcept;
void note_arguments(PyObject* arguments, PyObject* keywords) noexcept;

}  // namespace otelprof::python::padding
