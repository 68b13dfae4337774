// Counts the samples in a `DataLoader`'s batches. No Python runs here, and it needs the GIL.
#pragma once

#include <pybind11/pybind11.h>

namespace otelprof::python::batch_sizes {

void note_fetched(PyObject* iterator, PyObject* batch) noexcept;

}  // namespace otelprof::python::batch_sizes
