// A multiplication and an addition are two FLOPs. Where torch.profiler has a formula, this is the
// same. Arguments are as the user gave them, right or wrong, so every access is checked.
#include <algorithm>
#include <array>
#include <stdexcept>

#include "model/inputs.h"

namespace otelprof {
namespace {

using Inputs = std::vector<Input>;

// In floating point, because the sizes of meta and expanded tensors can overflow any integer.
double product(const Sizes& sizes, size_t from = 0) {
  double total = 1;
  for (size_t at = from; at < sizes.size(); ++at) {
    total *= static_cast<double>(sizes[at]);
  }
  return total;
}

const Sizes& sizes_of(const Inputs& inputs, size_t argument) {
  const auto& tensor = std::get<Tensor>(inputs.at(argument));
  if (!tensor.has_sizes) {
    throw std::out_of_range("unknown sizes");
  }
  return tensor.sizes;
}

double from_end(const Sizes& sizes, size_t back) {
  return static_cast<double>(sizes.at(sizes.size() - back));
}

// One value may stand for every dimension.
template <class T>
T element(const Inputs& inputs, size_t argument, size_t at) {
  const std::vector<Scalar>& values = std::get<List<Scalar>>(inputs.at(argument)).elements;
  return std::get<T>(values.at(values.size() == 1 ? 0 : at));
}

bool flag(const Inputs& inputs, size_t argument) {
  return std::get<bool>(std::get<Scalar>(inputs.at(argument)));
}

double elementwise(const Inputs& inputs) { return product(sizes_of(inputs, 0)); }

template <size_t First>
double matmul(const Inputs& inputs) {
  return 2 * product(sizes_of(inputs, First)) * from_end(sizes_of(inputs, First + 1), 1);
}

// Each weight is used once at each position of the output, or of the input if transposed.
double convolution_over(const Sizes& positions, const Sizes& weight) {
  return 2 * static_cast<double>(positions.at(0)) * product(positions, 2) * product(weight);
}

double direct_convolution(const Inputs& inputs) {
  Sizes output = sizes_of(inputs, 0);
  const Sizes& weight = sizes_of(inputs, 1);
  if (output.size() != weight.size()) {
    return 0;
  }
  for (size_t dimension = 2; dimension < output.size(); ++dimension) {
    const auto setting = [&](size_t argument) { return element<int64_t>(inputs, argument, dimension - 2); };
    const int64_t room = output[dimension] + (2 * setting(4)) - (setting(5) * (weight[dimension] - 1)) - 1;
    output[dimension] = room >= 0 && setting(3) > 0 ? (room / setting(3)) + 1 : 0;
  }
  return convolution_over(output, weight);
}

double convolution(const Inputs& inputs) {
  return flag(inputs, 6) ? convolution_over(sizes_of(inputs, 0), sizes_of(inputs, 1))
                         : direct_convolution(inputs);
}

double convolution_backward(const Inputs& inputs) {
  const int gradients = (element<bool>(inputs, 10, 0) ? 1 : 0) + (element<bool>(inputs, 10, 1) ? 1 : 0);
  return gradients * convolution_over(sizes_of(inputs, flag(inputs, 7) ? 1 : 0), sizes_of(inputs, 2));
}

// Matrix products of the size of query by key, and of weights by value. A causal mask saves nothing here.
template <size_t Query, int KeyProducts, int ValueProducts>
double attention(const Inputs& inputs) {
  const Sizes& query = sizes_of(inputs, Query);
  const double scores = product(query) / from_end(query, 1) * from_end(sizes_of(inputs, Query + 1), 2);
  return 2 * scores *
         ((KeyProducts * from_end(query, 1)) + (ValueProducts * from_end(sizes_of(inputs, Query + 2), 1)));
}

using Formula = double (*)(const Inputs&);

Formula formula_for(std::string_view op) {
  constexpr std::array<std::pair<std::string_view, Formula>, 9> kFormulas{{
      {"aten::mm", matmul<0>},
      {"aten::bmm", matmul<0>},
      {"aten::addmm", matmul<1>},
      {"aten::baddbmm", matmul<1>},
      {"aten::mul", elementwise},
      {"aten::add", elementwise},
      {"aten::conv2d", direct_convolution},
      {"aten::convolution", convolution},
      {"aten::convolution_backward", convolution_backward},
  }};
  // The fused kernels. The fallback in plain ops is counted through its matrix products.
  if (op.starts_with("aten::_scaled_dot_product_") && !op.ends_with("_math")) {
    return op.ends_with("_backward") ? attention<1, 3, 2> : attention<0, 1, 1>;
  }
  const auto* found = std::ranges::find(kFormulas, op, [](const auto& entry) { return entry.first; });
  return found != kFormulas.end() ? found->second : nullptr;
}

}  // namespace

uint64_t flops_of(std::string_view op, const Inputs& inputs) {
  const Formula formula = formula_for(op);
  try {
    const double flops = formula != nullptr ? formula(inputs) : 0;
    return flops > 0 && flops < 0x1p63 ? static_cast<uint64_t>(flops) : 0;
  } catch (const std::exception&) {
    return 0;
  }
}

uint64_t flops_of(std::string_view op, std::string_view inputs) {
  return formula_for(op) != nullptr ? flops_of(op, decode_inputs(inputs)) : 0;
}

}  // namespace otelprof
