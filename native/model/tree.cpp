#include "model/tree.h"

namespace otelprof {

void Tree::add_detail(NodeIndex node, Detail detail) {
  details.push_back({std::move(detail), nodes[node].details});
  nodes[node].details = static_cast<uint32_t>(details.size());
}

NodeIndex Tree::module_of(NodeIndex node) const {
  while (node != kRoot && nodes[node].kind != Kind::Module) {
    const auto* facts = find_detail<OpFacts>(node);
    node = facts != nullptr && facts->forward != kRoot ? facts->forward : nodes[node].parent;
  }
  return node;
}

std::string Tree::full_path_of(NodeIndex module) const {
  const auto* facts = find_detail<ModuleFacts>(module);
  const std::string path(path_of(nodes[module]));
  return facts == nullptr || facts->outermost || facts->model.empty() ? path : facts->model + "." + path;
}

}  // namespace otelprof
