#include "totals/modules.h"

namespace otelprof {

SortedMap<ModuleTotal> modules_of(const Step& step) {
  const Tree& tree = step.tree;
  std::map<NodeIndex, int64_t> activations{{kRoot, 0}};
  // Parents come before their children. A module that is recomputed in a backward pass is part of that pass.
  std::vector<bool> in_backward(tree.nodes.size());
  for (NodeIndex index = 1; index < tree.nodes.size(); ++index) {
    const Node& node = tree.nodes[index];
    in_backward[index] = in_backward[node.parent] || node.name->text.starts_with(kAutogradEnginePrefix);
    if (node.kind == Kind::Module) {
      activations.try_emplace(index);
    }
    if (const auto* use = in_backward[index] ? nullptr : tree.find_detail<MemoryUse>(index)) {
      activations[tree.module_of(index)] +=
          static_cast<int64_t>(use->allocated) - static_cast<int64_t>(use->freed);
    }
  }
  SortedMap<ModuleTotal> totals;
  // Children first, so that each is complete when it is added to its parent.
  for (auto call = activations.rbegin(); call->first != kRoot; ++call) {
    const auto [index, bytes] = *call;
    activations[tree.module_of(tree.nodes[index].parent)] += bytes;
    ModuleTotal& total = totals[tree.full_path_of(index)];
    const auto* facts = tree.find_detail<ModuleFacts>(index);
    total.class_name = facts != nullptr ? facts->class_name : "";
    total.activations += bytes;
  }
  return totals;
}

}  // namespace otelprof
