#include "python/padding.h"

#include <algorithm>
#include <optional>
#include <span>
#include <vector>

#include "python/bindings.h"
#include "python/model_facts.h"
#include "python/objects.h"
#include "python/tensor_memory.h"
#include "session/callbacks.h"

namespace otelprof::python::padding {
namespace {

constexpr size_t kMaxPositions = size_t{1} << 20U;

// Guarded by the GIL.
bool has_fetched_tokens = false;

// torch's losses skip this label by default.
constexpr int kIgnoredLabel = -100;

enum class Content : uint8_t { Mask, Labels, Ids };

// Padding is at the ends of rows. In a mask it is 0. Among ids it is guessed to be the first value that
// repeats at an end. Ignored labels count only at the back, since those at the front are a prompt's.
template <class Element>
std::optional<Padding> padding_in(uint64_t address, size_t rows, size_t length, Content content) {
  const own_time::ScopedLongSection timed(own_time::Account::Fixed);
  std::vector<Element> elements(rows * length);
  if (!tensor_memory::copy_if_resident(address, std::as_writable_bytes(std::span(elements)))) {
    return std::nullopt;
  }
  const auto row_at = [&](size_t at) { return std::span(elements).subspan(at * length, length); };
  std::optional<Element> pad;
  if (content != Content::Ids) {
    pad = static_cast<Element>(content == Content::Mask ? 0 : kIgnoredLabel);
  }
  for (const bool at_end : {true, false}) {
    for (size_t at = 0; at < rows && !pad; ++at) {
      const auto pair = at_end ? row_at(at).last(2) : row_at(at).first(2);
      pad = pair[0] == pair[1] && pair[0] >= Element{0} ? std::optional(pair[0]) : std::nullopt;
    }
  }
  Padding found{.positions = rows * length,
                .guessed_id = content == Content::Ids && pad ? *pad : int64_t{-1}};
  for (size_t at = 0; at < rows; ++at) {
    const auto row = row_at(at);
    const auto is_token = [&](Element element) { return element != pad; };
    const auto first = content == Content::Labels ? row.begin() : std::ranges::find_if(row, is_token);
    const auto tokens = std::find_if(row.rbegin(), row.rend(), is_token).base() - first;
    // A row of one value is a made-up input.
    const size_t own = tokens > 0 ? static_cast<size_t>(tokens) : length;
    found.tokens += own;
    found.trimmed = std::max<uint64_t>(found.trimmed, rows * own);
  }
  return content == Content::Labels && found.tokens == found.positions ? std::nullopt : std::optional(found);
}

bool measure(py::handle tensor, Content content) {
  if (!tensor || !model_facts::is_plain_tensor(tensor.ptr()) ||
      tensor.attr("dtype").attr("is_floating_point").cast<bool>()) {
    return false;
  }
  const py::tuple shape = tensor.attr("shape");
  if (shape.size() != 2 || !tensor.attr("is_cpu").cast<bool>() ||
      !tensor.attr("is_contiguous")().cast<bool>()) {
    return false;
  }
  const auto rows = shape[0].cast<size_t>();
  const auto length = shape[1].cast<size_t>();
  const auto size = tensor.attr("itemsize").cast<size_t>();
  if (rows == 0 || length < 2 || rows * length > kMaxPositions ||
      (size != 8 && size != 4 && (size != 1 || content != Content::Mask))) {
    return false;
  }
  const uint64_t storage = tensor_memory::storage_address(tensor);
  if (storage == 0) {
    return false;
  }
  const uint64_t address = storage + (tensor.attr("storage_offset")().cast<uint64_t>() * size);
  auto* count = size == 4 ? padding_in<int32_t> : padding_in<uint8_t>;
  const std::optional<Padding> found =
      (size == 8 ? padding_in<int64_t> : count)(address, rows, length, content);
  if (found) {
    Recorder::emit(*found);
  }
  return found.has_value();
}

bool are_of_one_shape(py::handle one, py::handle other) {
  return model_facts::is_plain_tensor(one.ptr()) && model_facts::is_plain_tensor(other.ptr()) &&
         one.attr("shape").equal(other.attr("shape"));
}

// The mask of a batch, or else its ids. A sequence has the inputs first, and may have their labels next.
bool measure_batch(PyObject* batch, int depth) {
  static PyObject* const mask = PyUnicode_InternFromString("attention_mask");
  static PyObject* const ids = PyUnicode_InternFromString("input_ids");
  static PyObject* const data = PyUnicode_InternFromString("data");
  if (batch == nullptr || depth < 0) {
    return false;
  }
  if (PyTuple_Check(batch) || PyList_Check(batch)) {
    const Py_ssize_t size = PySequence_Fast_GET_SIZE(batch);
    return (size > 1 &&
            are_of_one_shape(PySequence_Fast_GET_ITEM(batch, 0), PySequence_Fast_GET_ITEM(batch, 1)) &&
            measure(PySequence_Fast_GET_ITEM(batch, 1), Content::Labels)) ||
           (size != 0 && measure_batch(PySequence_Fast_GET_ITEM(batch, 0), depth - 1));
  }
  if (PyDict_Check(batch)) {
    return measure(PyDict_GetItem(batch, mask), Content::Mask) ||
           measure_batch(PyDict_GetItem(batch, ids), depth - 1);
  }
  // A tokenizer gives a `UserDict`.
  return PyType_HasFeature(Py_TYPE(batch), Py_TPFLAGS_MAPPING) != 0
             ? measure_batch(member(batch, data), depth - 1)
             : measure(batch, Content::Ids);
}

bool note(PyObject* batch) noexcept try {
  constexpr int kMaxDepth = 3;
  const own_time::Section timed;
  return measure_batch(batch, kMaxDepth);
} catch (const std::exception&) {
  // Sparse and nested tensors have no data to point to.
  return false;
}

}  // namespace

void note_fetched(PyObject* batch) noexcept { has_fetched_tokens = note(batch) || has_fetched_tokens; }

void note_arguments(PyObject* arguments, PyObject* keywords) noexcept {
  if (!has_fetched_tokens && !note(keywords)) {
    note(arguments);
  }
}

}  // namespace otelprof::python::padding
