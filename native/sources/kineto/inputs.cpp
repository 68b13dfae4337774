// An op's arguments, from the shapes, types and values that torch.profiler gives as text.
#include <algorithm>
#include <array>
#include <numeric>

#include "base/utf8.h"
#include "sources/kineto/members.h"
#include "sources/kineto/metadata.h"

namespace otelprof::kineto {
namespace {

uint32_t element_size_of(std::string_view type) {
  constexpr std::array<std::pair<std::string_view, uint32_t>, 17> kSizes{{{"Double", 8},
                                                                          {"Long", 8},
                                                                          {"Byte", 1},
                                                                          {"Char", 1},
                                                                          {"Bool", 1},
                                                                          {"complex<double>", 16},
                                                                          {"complex<float>", 8},
                                                                          {"complex", 4},
                                                                          {"double", 8},
                                                                          {"long", 8},
                                                                          {"Float8", 1},
                                                                          {"Half", 2},
                                                                          {"BFloat16", 2},
                                                                          {"short", 2},
                                                                          {"char", 1},
                                                                          {"bool", 1},
                                                                          {"int8", 1}}};
  const auto* found =
      std::ranges::find_if(kSizes, [&](auto& each) { return type.find(each.first) != type.npos; });
  return found != kSizes.end() ? found->second : 4;
}

std::vector<Value> list_in(const Value& value) { return elements_of(value).value_or(std::vector<Value>()); }

Sizes sizes_in(const Value& value) {
  Sizes sizes;
  for (const Value& size : list_in(value)) {
    sizes.push_back(size.integer().value_or(0));
  }
  return sizes;
}

Scalar scalar_in(const Value& value) {
  if (value.text == "True" || value.text == "False") {
    return value.text == "True";
  }
  const std::optional<int64_t> whole = value.integer();
  return whole ? Scalar(*whole) : Scalar(value.real().value_or(0));
}

Input input_of(const char* type, const Value& dims, const Value& strides, const Value& value) {
  const std::string_view name = type;
  if (name == "ScalarList") {
    List<Scalar> list;
    const std::string_view inside = value.text.size() < 2 ? "" : value.text.substr(1, value.text.size() - 2);
    for (const Value& each : list_in({Value::Type::Array, inside})) {
      list.elements.push_back(scalar_in(each));
    }
    return list;
  }
  if (name == "TensorList") {
    List<Tensor> list;
    for (const Value& each : list_in(dims)) {
      list.elements.push_back({{.dtype = "", .has_sizes = true}, sizes_in(each), {}});
    }
    return list;
  }
  if (name == "Scalar") {
    return scalar_in(value);
  }
  const OtelprofTensor tensor{.dtype = type, .element_size = element_size_of(name), .has_sizes = true};
  return name.empty() ? Input() : Tensor{tensor, sizes_in(dims), sizes_in(strides)};
}

}  // namespace

std::string Attributes::inputs_in(const Metadata& metadata) {
  std::string text;
  if (metadata.text.find("\"Input ") != std::string_view::npos) {
    for_each_member(metadata.text, [&](std::string_view key, const Value& value) {
      if (value.type == Value::Type::Array && (key.starts_with("Input ") || key == "Concrete Inputs")) {
        text.append(text.empty() ? "\"" : ",\"").append(key).append("\":[").append(value.text).append("]");
      }
    });
  }
  return text;
}

void Attributes::complete(const Metadata& metadata, Collective& collective) {
  // No transfer is this large, and sums of these cannot overflow.
  constexpr double kMostBytes = 1e13;
  double elements = 0;
  uint32_t element_size = 0;
  for_each_member(metadata.text, [&](std::string_view key, const Value& value) {
    if (key == "Process Group Name" && collective.group.empty()) {
      collective.group = valid_utf8(value.characters());
    } else if (key == "Group size") {
      collective.group_size = static_cast<uint32_t>(value.integer().value_or(0));
    } else if (key == "In msg nelems" || key == "Out msg nelems") {
      elements = std::max(elements, static_cast<double>(value.integer().value_or(0)));
    } else if (key == "dtype") {
      element_size = element_size_of(value.text);
    }
  });
  const std::vector<Input> inputs = decode(inputs_in(metadata));
  if (const auto* first = inputs.empty() ? nullptr : std::get_if<Tensor>(inputs.data());
      first && elements == 0) {
    // That is the input, and a collective's size is the larger of its input and its output.
    elements = std::reduce(first->sizes.begin(), first->sizes.end(), 1.0, std::multiplies<double>());
    elements *= collective.kind == "all_gather" ? collective.group_size : 1;
    element_size = first->element_size;
  }
  if (collective.bytes == 0) {
    collective.bytes = static_cast<int64_t>(std::clamp(elements * element_size, 0.0, kMostBytes));
  }
}

std::vector<Input> Attributes::decode(std::string_view text) {
  std::map<std::string, std::vector<Value>> columns;
  for_each_member(
      text, [&](std::string_view key, const Value& value) { columns[snake_case(key)] = list_in(value); });
  std::vector<Input> inputs;
  for (size_t at = 0; at < columns["input_dims"].size(); ++at) {
    const auto cell = [&](const char* key) { return at < columns[key].size() ? columns[key][at] : Value{}; };
    const std::string type = columns["input_type"].empty() ? "?" : cell("input_type").characters();
    inputs.push_back(input_of(types_.insert(type).first->c_str(), cell("input_dims"), cell("input_strides"),
                              cell("concrete_inputs")));
  }
  return inputs;
}

}  // namespace otelprof::kineto
