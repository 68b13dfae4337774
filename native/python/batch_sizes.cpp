#include "python/batch_sizes.h"

#include <algorithm>

#include "python/model_facts.h"
#include "python/objects.h"
#include "record/own_time.h"
#include "record/recorder.h"

namespace otelprof::python::batch_sizes {
namespace {

// 0 if the loader's batches have no set size.
int64_t set_size_of(PyObject* iterator) {
  static PyObject* const sampler_key = PyUnicode_InternFromString("_index_sampler");
  static PyObject* const size_key = PyUnicode_InternFromString("batch_size");
  PyObject* sampler = member(iterator, sampler_key);
  PyObject* size = sampler != nullptr ? member(sampler, size_key) : nullptr;
  int overflow = 0;
  return size != nullptr && PyLong_CheckExact(size)
             ? std::max<int64_t>(PyLong_AsLongLongAndOverflow(size, &overflow), 0)
             : 0;
}

int64_t samples_in(PyObject* batch, int64_t set_size) {
  ModelCall first;
  model_facts::add_sizes(first, model_facts::first_tensor(batch, 3));
  if (first.dimensions == 0 || set_size == 0) {
    return std::max(first.sizes[0], set_size);
  }
  // A batch of sequences may have time as its first dimension, and one of graphs has their nodes there.
  const bool may_be_time_major = first.dimensions > 1 && first.sizes[1] == set_size;
  return may_be_time_major ? set_size : std::min(first.sizes[0], set_size);
}

}  // namespace

void note_fetched(PyObject* iterator, PyObject* batch) noexcept {
  const own_time::Section timed;
  if (const int64_t samples = samples_in(batch, set_size_of(iterator)); samples > 0) {
    Recorder::emit(Fetched{samples});
  }
}

}  // namespace otelprof::python::batch_sizes
