// An op's arguments, decoded from what the probe recorded.
#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "probe/api.h"

namespace otelprof {

using Sizes = std::vector<int64_t>;

struct Tensor : OtelprofTensor {
  Sizes sizes;
  Sizes strides;
};

using Scalar = std::variant<int64_t, double, bool>;

template <class Element>
struct List {
  std::vector<Element> elements;
  size_t cut = 0;
};

// The first is any other argument: nothing, text, a device, an object or a symbolic number.
using Input = std::variant<std::monostate, Tensor, List<Tensor>, Scalar, List<Scalar>>;

std::vector<Input> decode_inputs(std::string_view recorded);

// Replaces each tensor's `storage` with what `replace` gives for it.
void replace_storages(std::string& recorded, const std::function<uint64_t(uint64_t)>& replace);

// One string for each argument.
struct InputColumns {
  std::vector<std::string> shapes;
  std::vector<std::string> strides;
  std::vector<std::string> dtypes;
  std::vector<std::string> devices;
  std::vector<std::string> layouts;
  std::vector<std::string> values;
  std::vector<std::string> tensor_ids;
};

// Cuts valid UTF-8 to the limit, and to what backends take, with a mark.
std::string shortened(std::string cell, size_t max_characters);

InputColumns describe(const std::vector<Input>& inputs, size_t max_characters);

// `cpu`, `cuda:0`
std::string device_name(const OtelprofDevice& device);

// The arithmetic of an op, and the least that it must read and write. Each is 0 if it has no formula.
struct OpCost {
  uint64_t flops = 0;
  uint64_t bytes = 0;
};
OpCost cost_of_op(std::string_view op, const std::vector<Input>& inputs);

// As torch.profiler counts them. 0 for an op with no formula. `inputs` is decoded only if there is one.
uint64_t flops_of(std::string_view op, const std::vector<Input>& inputs);
uint64_t flops_of(std::string_view op, std::string_view inputs);

}  // namespace otelprof
