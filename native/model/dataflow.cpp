#include "model/dataflow.h"

#include <algorithm>
#include <array>
#include <unordered_map>

namespace otelprof {
namespace {

using Producers = std::unordered_map<TensorId, Provenance>;

bool draws_random_numbers(std::string_view op) {
  constexpr std::array kWords{"rand",        "normal",      "uniform", "bernoulli", "dropout",
                              "multinomial", "exponential", "poisson", "cauchy",    "geometric"};
  return std::ranges::any_of(kWords,
                             [&](const char* word) { return op.find(word) != std::string_view::npos; });
}

std::vector<Tensor> tensors_among(std::vector<Input> inputs) {
  std::vector<Tensor> tensors;
  for (Input& input : inputs) {
    if (auto* tensor = std::get_if<Tensor>(&input)) {
      tensors.push_back(std::move(*tensor));
    } else if (const auto* list = std::get_if<List<Tensor>>(&input)) {
      tensors.insert(tensors.end(), list->elements.begin(), list->elements.end());
    }
  }
  return tensors;
}

Provenance follow_op(std::string_view op, const OpFacts& facts, bool has_device_allocations,
                     Producers& producers) {
  const std::vector<Tensor> tensors = tensors_among(decode_inputs(facts.inputs));
  Provenance result{.depth = 1, .is_constant = !draws_random_numbers(op)};
  for (const Tensor& tensor : tensors) {
    if (!tensor.has_sizes || (tensor.device.index >= 0 && !has_device_allocations)) {
      return {};
    }
    if (const auto producer = producers.find(tensor.storage); producer != producers.end()) {
      result.depth = std::max(result.depth, producer->second.depth + 1);
      result.is_constant = result.is_constant && producer->second.is_constant;
    } else {
      // A number that Python gave arrives as a tensor with no dimensions.
      result.is_constant = result.is_constant && tensor.sizes.empty();
    }
  }
  if (op.ends_with('_') && !tensors.empty()) {
    producers[tensors.front().storage] = result;
  }
  return result;
}

}  // namespace

std::vector<Provenance> provenance_of(const Tree& tree, bool has_device_allocations) {
  std::vector<Provenance> of_nodes(tree.nodes.size());
  Producers producers;
  for (NodeIndex index = 1; index < tree.nodes.size(); ++index) {
    const Node& node = tree.nodes[index];
    if (node.kind != Kind::Op) {
      continue;
    }
    const auto* facts = tree.find_detail<OpFacts>(index);
    if (tree.nodes[node.parent].kind == Kind::Op) {
      of_nodes[index] = of_nodes[node.parent];
    } else if (facts != nullptr && !facts->inputs.empty()) {
      of_nodes[index] = follow_op(node.name->text, *facts, has_device_allocations, producers);
    }
    if (const auto* use = tree.find_detail<MemoryUse>(index)) {
      for (const TensorId id : use->ids) {
        producers[id] = of_nodes[index];
      }
    }
  }
  return of_nodes;
}

}  // namespace otelprof
