#include "model/inputs.h"

#include <algorithm>
#include <array>
#include <bit>
#include <charconv>
#include <cmath>
#include <cstring>

#include "base/utf8.h"

namespace otelprof {
namespace {

// Tempo cuts longer attributes, with no mark.
constexpr size_t kMaxCharacters = 2048;

template <class T>
T take(std::string_view& rest) {
  T value{};
  rest.remove_prefix(rest.copy(reinterpret_cast<char*>(&value), sizeof value));
  return value;
}

template <class Element>
List<Element> take_list(const OtelprofInput& header, std::string_view& rest);

Input take_input(std::string_view& rest) {
  const auto header = take<OtelprofInput>(rest);
  switch (header.tag) {
    case OtelprofInput::kTensor: {
      Tensor tensor{take<OtelprofTensor>(rest), Sizes(header.count), Sizes(header.count)};
      std::ranges::generate(tensor.sizes, [&] { return take<int64_t>(rest); });
      std::ranges::generate(tensor.strides, [&] { return take<int64_t>(rest); });
      return tensor;
    }
    case OtelprofInput::kTensorList: return take_list<Tensor>(header, rest);
    case OtelprofInput::kScalarList: return take_list<Scalar>(header, rest);
    case OtelprofInput::kInteger: return Scalar(header.value);
    case OtelprofInput::kReal: return Scalar(std::bit_cast<double>(header.value));
    case OtelprofInput::kBoolean: return Scalar(header.value != 0);
    default: return {};
  }
}

template <class Element>
List<Element> take_list(const OtelprofInput& header, std::string_view& rest) {
  List<Element> list{std::vector<Element>(header.count), static_cast<size_t>(header.value) - header.count};
  for (Element& element : list.elements) {
    // An undefined tensor stays empty.
    if (Input input = take_input(rest); std::holds_alternative<Element>(input)) {
      element = std::get<Element>(std::move(input));
    }
  }
  return list;
}

template <class Elements, class Format>
std::string bracketed(const Elements& elements, size_t cut, Format format) {
  std::string text = "[";
  for (const auto& element : elements) {
    text.append(&element != elements.data() ? ", " : "").append(format(element));
  }
  if (cut != 0) {
    text.append(elements.empty() ? "... " : ", ... ").append(std::to_string(cut)).append(" more");
  }
  return text += ']';
}

std::string text_of(const Sizes& sizes) {
  return bracketed(sizes, 0, [](int64_t size) { return std::to_string(size); });
}

// As Python prints it.
std::string text_of(const Scalar& scalar) {
  if (const auto* flag = std::get_if<bool>(&scalar)) {
    return *flag ? "True" : "False";
  }
  if (const auto* integer = std::get_if<int64_t>(&scalar)) {
    return std::to_string(*integer);
  }
  const double real = std::get<double>(scalar);
  const bool plain = real == 0 || (std::abs(real) >= 1e-4 && std::abs(real) < 1e16);
  const auto format = plain ? std::chars_format::fixed : std::chars_format::scientific;
  std::array<char, 32> digits{};
  const std::string text(digits.data(), std::to_chars(digits.begin(), digits.end(), real, format).ptr);
  return text.find_first_of(".en") == std::string::npos ? text + ".0" : text;
}

std::string shape_of(const Tensor& tensor) { return tensor.has_sizes ? text_of(tensor.sizes) : "?"; }
std::string strides_of(const Tensor& tensor) { return tensor.has_sizes ? text_of(tensor.strides) : "?"; }
std::string id_of(const Tensor& tensor) { return tensor.storage != 0 ? std::to_string(tensor.storage) : ""; }
std::string device_of(const Tensor& tensor) { return device_name(tensor.device); }
std::string layout_of(const Tensor& tensor) { return tensor.layout != nullptr ? tensor.layout : ""; }

struct Cells {
  std::string shape = "[]";
  std::string strides = "[]";
  std::string dtype;
  std::string device;
  std::string layout;
  std::string value;
  std::string tensor_id;
};

struct Describe {
  Cells operator()(std::monostate /*other*/) const { return {}; }
  Cells operator()(const Scalar& scalar) const { return {.dtype = "Scalar", .value = text_of(scalar)}; }

  Cells operator()(const List<Scalar>& list) const {
    return {.dtype = "ScalarList",
            .value = bracketed(list.elements, list.cut, [](Scalar s) { return text_of(s); })};
  }

  Cells operator()(const Tensor& tensor) const {
    return {shape_of(tensor), strides_of(tensor), tensor.dtype, device_of(tensor), layout_of(tensor), "",
            id_of(tensor)};
  }

  Cells operator()(const List<Tensor>& list) const {
    const auto each = [&](auto format) { return bracketed(list.elements, list.cut, format); };
    return {each(shape_of), each(strides_of), "TensorList", each(device_of), each(layout_of), "",
            each(id_of)};
  }
};

}  // namespace

std::vector<Input> decode_inputs(std::string_view recorded) {
  std::vector<Input> inputs;
  while (!recorded.empty()) {
    inputs.push_back(take_input(recorded));
  }
  return inputs;
}

void replace_storages(std::string& recorded, const std::function<uint64_t(uint64_t)>& replace) {
  for (std::string_view rest = recorded; !rest.empty();) {
    if (const auto header = take<OtelprofInput>(rest); header.tag == OtelprofInput::kTensor) {
      char* place = &recorded[recorded.size() - rest.size()];
      auto tensor = take<OtelprofTensor>(rest);
      tensor.storage = replace(tensor.storage);
      std::memcpy(place, &tensor, sizeof tensor);
      rest.remove_prefix(2 * sizeof(int64_t) * header.count);
    }
  }
}

std::string shortened(std::string cell, size_t max_characters) {
  const size_t limit = std::max<size_t>(std::min(max_characters, kMaxCharacters), 3);
  return cell.size() <= limit ? std::move(cell) : std::string(first_bytes(cell, limit - 3)) + "...";
}

InputColumns describe(const std::vector<Input>& inputs, size_t max_characters) {
  const auto add = [max_characters](std::vector<std::string>& column, std::string& cell) {
    column.push_back(shortened(std::move(cell), max_characters));
  };
  InputColumns columns;
  for (const Input& input : inputs) {
    Cells cells = std::visit(Describe(), input);
    add(columns.shapes, cells.shape);
    add(columns.strides, cells.strides);
    add(columns.dtypes, cells.dtype);
    add(columns.devices, cells.device);
    add(columns.layouts, cells.layout);
    add(columns.values, cells.value);
    add(columns.tensor_ids, cells.tensor_id);
  }
  return columns;
}

std::string device_name(const OtelprofDevice& device) {
  const std::string type = device.type != nullptr ? device.type : "";
  return device.index < 0 || type.empty() ? type : type + ":" + std::to_string(device.index);
}

}  // namespace otelprof
