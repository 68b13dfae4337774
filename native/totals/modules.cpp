#include "totals/usual_steps.h"

namespace otelprof {

void ModuleTotal::operator+=(const ModuleTotal& other) {
  *this = {other.class_name,  forward + other.forward, backward + other.backward,
           self + other.self, device + other.device,   activations + other.activations};
}

void add_modules(const Step& step, SortedMap<ModuleTotal>& totals) {
  const Tree& tree = step.tree;
  std::map<NodeIndex, ModuleTotal> calls;
  // Parents come before their children. A module that is recomputed in a backward pass is part of that pass.
  std::vector<NodeIndex> backward_node(tree.nodes.size(), kRoot);
  for (NodeIndex index = 1; index < tree.nodes.size(); ++index) {
    const Node& node = tree.nodes[index];
    backward_node[index] = backward_node[node.parent];
    if (backward_node[index] == kRoot && node.name->text.starts_with(kAutogradEnginePrefix)) {
      backward_node[index] = index;
    }
    const bool in_backward = backward_node[index] != kRoot;
    ModuleTotal& call = calls[tree.module_of(in_backward ? backward_node[index] : index)];
    if (backward_node[index] == index || (node.kind == Kind::Module && !in_backward)) {
      (in_backward ? call.backward : call.forward) += node.duration();
      call.self += node.duration();
    }
    if (const auto* use = in_backward ? nullptr : tree.find_detail<MemoryUse>(index)) {
      call.activations += static_cast<int64_t>(use->allocated) - static_cast<int64_t>(use->freed);
    }
    if (const auto* launched = tree.find_detail<DeviceTime>(index)) {
      call.device += launched->time;
    }
  }
  // Children first, so that each is complete when it is added to its parent.
  calls.try_emplace(kRoot);
  for (auto entry = calls.rbegin(); entry->first != kRoot; ++entry) {
    auto& [index, call] = *entry;
    ModuleTotal& parent = calls[tree.module_of(tree.nodes[index].parent)];
    parent += {.backward = call.backward,
               .self = -call.forward,
               .device = call.device,
               .activations = call.activations};
    const auto* facts = tree.find_detail<ModuleFacts>(index);
    call.class_name = facts != nullptr ? facts->class_name : "";
    totals[tree.full_path_of(index)] += call;
  }
}

}  // namespace otelprof
