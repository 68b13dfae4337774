// The least that an op must compute, read and write, from its arguments alone. A product reads each operand
// once and writes its result once. Any other op counts one FLOP for each element.
#include <algorithm>
#include <functional>
#include <numeric>

#include "model/inputs.h"

namespace otelprof {
namespace {

// In floating point, because the sizes of meta and expanded tensors can overflow any integer.
struct Amounts {
  double flops = 0;
  double bytes = 0;
};

// Each name stands between spaces, without `aten::` and without the underscore of an op in place.
constexpr std::string_view kElementwise =
    " abs add addcdiv addcmul bitwise_and bitwise_not bitwise_or clamp clamp_max clamp_min cos div elu"
    " elu_backward erf exp gelu gelu_backward hardswish hardswish_backward hardtanh hardtanh_backward"
    " leaky_relu leaky_relu_backward lerp log log1p logical_and logical_not logical_or masked_fill maximum"
    " minimum mul native_dropout native_dropout_backward neg pow reciprocal relu rsqrt sigmoid"
    " sigmoid_backward silu silu_backward sin softplus sqrt sub tanh tanh_backward threshold_backward where"
    " tril triu cumsum cumprod sort flip roll _softmax _log_softmax _softmax_backward_data"
    " _log_softmax_backward_data ";
constexpr std::string_view kComparisons = " eq ge gt le lt ne isnan ";
// The result has the size of the first argument.
constexpr std::string_view kNormalisations =
    " native_layer_norm native_layer_norm_backward native_batch_norm native_batch_norm_backward"
    " cudnn_batch_norm cudnn_batch_norm_backward miopen_batch_norm native_group_norm"
    " native_group_norm_backward _fused_rms_norm _fused_rms_norm_backward ";
constexpr std::string_view kReductions =
    " all amax amin any argmax argmin linalg_vector_norm max mean min prod std sum var topk median kthvalue"
    " _unique2 nonzero avg_pool2d _adaptive_avg_pool2d max_pool2d_with_indices ";
constexpr std::string_view kFills = " fill zero bernoulli normal uniform ";

bool is_among(std::string_view names, std::string_view op) {
  return names.find(" " + std::string(op) + " ") != std::string_view::npos;
}

double count_of(const Sizes& sizes) {
  return std::accumulate(sizes.begin(), sizes.end(), 1.0,
                         [](double all, int64_t size) { return all * static_cast<double>(size); });
}

double whole_bytes(const Tensor& tensor) { return count_of(tensor.sizes) * tensor.element_size; }

// An expanded dimension is stored once.
double stored_bytes(const Tensor& tensor) {
  double bytes = whole_bytes(tensor);
  for (size_t at = 0; at < std::min(tensor.sizes.size(), tensor.strides.size()); ++at) {
    bytes /= tensor.strides[at] == 0 && tensor.sizes[at] > 0 ? static_cast<double>(tensor.sizes[at]) : 1;
  }
  return bytes;
}

// A list that was cut is taken to go on alike.
double list_bytes(const Input& input) {
  const auto* list = std::get_if<List<Tensor>>(&input);
  if (list == nullptr || list->elements.empty()) {
    return 0;
  }
  const auto count = static_cast<double>(list->elements.size());
  return std::transform_reduce(list->elements.begin(), list->elements.end(), 0.0, std::plus(), whole_bytes) *
         (count + static_cast<double>(list->cut)) / count;
}

class Arguments {
 public:
  explicit Arguments(const std::vector<Input>& inputs) : inputs_(inputs) {
    for (const Input& input : inputs) {
      if (const auto* tensor = std::get_if<Tensor>(&input)) {
        tensors_.push_back(tensor);
      }
    }
  }

  [[nodiscard]] Amounts of(std::string_view op, double flops) const {
    if (op == "cat" || op.starts_with("_foreach_") || op.starts_with("_fused_ada") || op == "_fused_sgd") {
      return of_lists(op);
    }
    if (tensors_.empty() || !std::ranges::all_of(tensors_, &Tensor::has_sizes)) {
      return {};
    }
    if (op.ends_with("mm") && flops != 0) {
      return product(op.ends_with("addmm") || op == "baddbmm", flops);
    }
    if (op.starts_with("convolution") && flops != 0) {
      return {flops, read(whole_bytes) + written_by_convolution(op != "convolution", flops)};
    }
    if (op.starts_with("_scaled_dot_product_") && flops != 0) {
      return {flops, read(whole_bytes) + ((op.ends_with("_backward") ? 3 : 1) * whole_bytes(first()))};
    }
    return of_elements(op);
  }

 private:
  [[nodiscard]] Amounts of_elements(std::string_view op) const {
    if (const bool compares = is_among(kComparisons, op); compares || is_among(kElementwise, op)) {
      const uint32_t widest = std::ranges::max(tensors_, {}, [](const Tensor* each) {
                                return each->sizes.empty() ? 0 : each->element_size;
                              })->element_size;
      return {broadcast(), read(stored_bytes) + (broadcast() * (compares ? 1 : widest))};
    }
    if (const bool writes = is_among(kNormalisations, op); writes || is_among(kReductions, op)) {
      return {count_of(first().sizes), read(stored_bytes) + (writes ? whole_bytes(first()) : 0)};
    }
    return {0, op == "copy" ? read(stored_bytes) : whole_bytes(first()) * (is_among(kFills, op) ? 1 : 0)};
  }

  [[nodiscard]] const Tensor& first() const { return *tensors_.front(); }

  [[nodiscard]] double read(double (*bytes_of)(const Tensor&)) const {
    return std::transform_reduce(tensors_.begin(), tensors_.end(), 0.0, std::plus(),
                                 [&](const Tensor* each) { return bytes_of(*each); });
  }

  [[nodiscard]] double broadcast() const {
    Sizes reversed;
    for (const Tensor* tensor : tensors_) {
      reversed.resize(std::max(reversed.size(), tensor->sizes.size()), 1);
      std::transform(tensor->sizes.rbegin(), tensor->sizes.rend(), reversed.begin(), reversed.begin(),
                     [](int64_t own, int64_t known) { return known == 1 ? own : known; });
    }
    return count_of(reversed);
  }

  [[nodiscard]] Amounts product(bool has_bias, double flops) const {
    const Tensor& left = *tensors_.at(has_bias ? 1 : 0);
    const double results = flops / 2 / static_cast<double>(left.sizes.at(left.sizes.size() - 1));
    return {flops + (has_bias ? results : 0), read(whole_bytes) + (results * left.element_size)};
  }

  [[nodiscard]] double written_by_convolution(bool is_backward, double flops) const {
    const auto values = [&](size_t at) { return std::get<List<Scalar>>(inputs_.at(at)).elements; };
    if (is_backward) {
      return (std::get<bool>(values(10).at(0)) ? whole_bytes(*tensors_.at(1)) : 0) +
             (std::get<bool>(values(10).at(1)) ? whole_bytes(*tensors_.at(2)) : 0);
    }
    const Sizes& weight = tensors_.at(1)->sizes;
    const double positions = flops / 2 / count_of(weight);
    if (!std::get<bool>(std::get<Scalar>(inputs_.at(6)))) {
      return positions * static_cast<double>(weight.at(0)) * first().element_size;
    }
    // A transposed one spreads its input by the strides.
    double results = positions * static_cast<double>(weight.at(1));
    for (const Scalar& stride : values(3)) {
      results *= static_cast<double>(std::get<int64_t>(stride));
    }
    return results * first().element_size;
  }

  // On the CPU, an op on lists calls an op for each tensor, and those are counted.
  [[nodiscard]] Amounts of_lists(std::string_view op) const {
    const auto* list = inputs_.empty() ? nullptr : std::get_if<List<Tensor>>(inputs_.data());
    if (list == nullptr || list->elements.empty() ||
        (op.starts_with("_foreach_") && device_name(list->elements.front().device) == "cpu")) {
      return {};
    }
    const double all = std::transform_reduce(inputs_.begin(), inputs_.end(), 0.0, std::plus(), list_bytes);
    // An optimizer writes everything back but the gradients.
    return {0, op.starts_with("_fused_") ? (2 * all) - list_bytes(inputs_.front())
                                         : all + list_bytes(inputs_.front())};
  }

  const std::vector<Input>& inputs_;
  std::vector<const Tensor*> tensors_;
};

}  // namespace

OpCost cost_of_op(std::string_view op, const std::vector<Input>& inputs) try {
  constexpr std::string_view kNamespace = "aten::";
  if (!op.starts_with(kNamespace)) {
    return {};
  }
  const std::string_view name =
      op.substr(kNamespace.size(), op.size() - kNamespace.size() - (op.ends_with('_') ? 1 : 0));
  const auto [flops, bytes] = Arguments(inputs).of(name, static_cast<double>(flops_of(op, inputs)));
  // Sums of these must not overflow.
  const bool is_sane = flops >= 0 && flops < 0x1p56 && bytes >= 0 && bytes < 0x1p48;
  return is_sane ? OpCost{static_cast<uint64_t>(flops), static_cast<uint64_t>(bytes)} : OpCost{};
} catch (const std::exception&) {
  return {};
}

}  // namespace otelprof
