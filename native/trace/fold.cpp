#include <algorithm>
#include <functional>
#include <ranges>

#include "trace/shape.h"

namespace otelprof {
namespace {

// Lifts a node above any that is ranked by its duration alone.
constexpr Nanos kPinned = 1ULL << 60U;

std::vector<NodeIndex> parents_first(const std::vector<Node>& nodes) {
  std::vector<NodeIndex> order{kRoot};
  order.reserve(nodes.size());
  std::vector<uint8_t> placed(nodes.size());
  placed[kRoot] = 1;
  for (NodeIndex node = 1; node < nodes.size(); ++node) {
    const auto first = static_cast<ptrdiff_t>(order.size());
    for (NodeIndex above = node; placed[above] == 0; above = nodes[above].parent) {
      placed[above] = 1;
      order.push_back(above);
    }
    std::reverse(order.begin() + first, order.end());
  }
  return order;
}

Nanos own_cost(const Node& node) {
  // Garbage collections are many and mostly tiny, so they are ranked like ops.
  const bool shapes_the_trace = node.kind == Kind::Phase && node.name->labels != Phase::Gc;
  return node.duration() + (shapes_the_trace ? kPinned : 0);
}

// Kernels are often shorter than ranges on the host, but readers look for them first. Each kernel that stays
// keeps its ancestors too, so only a few are pinned.
void pin_costly_kernels(const std::vector<Node>& nodes, size_t max_spans, Nanos negligible,
                        std::vector<Nanos>& cost) {
  std::vector<NodeIndex> kernels;
  for (NodeIndex node = 1; node < nodes.size(); ++node) {
    if (nodes[node].is_device_work() && nodes[node].duration() >= negligible) {
      kernels.push_back(node);
    }
  }
  const auto end = kernels.begin() + static_cast<ptrdiff_t>(std::min(kernels.size(), 1 + (max_spans / 16)));
  std::ranges::nth_element(kernels, end, std::greater(),
                           [&](NodeIndex node) { return nodes[node].duration(); });
  std::for_each(kernels.begin(), end,
                [&](NodeIndex node) { cost[node] = (kPinned / 2) + nodes[node].duration(); });
}

}  // namespace

std::vector<NodeIndex> fold(Step& step, size_t max_spans, Nanos negligible) {
  std::vector<Node>& nodes = step.tree.nodes;
  std::vector<NodeIndex> order = parents_first(nodes);
  if (max_spans == 0 || (nodes.size() <= max_spans && negligible == 0)) {
    return order;
  }
  std::vector<Nanos> cost(nodes.size());
  pin_costly_kernels(nodes, max_spans, negligible, cost);
  for (const NodeIndex node : std::views::reverse(order)) {
    cost[node] = std::max(cost[node], own_cost(nodes[node]));
    cost[nodes[node].parent] = std::max(cost[nodes[node].parent], cost[node]);
  }
  std::vector<Nanos> ranked = cost;
  const auto notable =
      static_cast<size_t>(std::ranges::count_if(cost, [&](Nanos each) { return each >= negligible; }));
  max_spans = std::clamp<size_t>(notable, 1, max_spans);
  const auto last_kept = ranked.begin() + static_cast<ptrdiff_t>(max_spans) - 1;
  std::ranges::nth_element(ranked, last_kept, std::greater());
  const Nanos threshold = *last_kept;
  // Ties go to the nodes that come first, so a kept node's parent is always kept.
  auto ties = std::count(ranked.begin(), last_kept + 1, threshold);

  std::vector<NodeIndex> kept;
  std::vector<NodeIndex> shown_in(nodes.size());
  for (const NodeIndex node : order) {
    if (cost[node] > threshold || (cost[node] == threshold && ties-- > 0)) {
      kept.push_back(node);
      shown_in[node] = node;
    } else {
      nodes[node].hidden = true;
      shown_in[node] = shown_in[nodes[node].parent];
      nodes[shown_in[node]].folded += 1 + nodes[node].folded;
    }
  }
  return kept;
}

}  // namespace otelprof
