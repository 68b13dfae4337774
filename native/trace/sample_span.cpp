#include <algorithm>

#include "model/stacks.h"
#include "trace/shape.h"

namespace otelprof {

void add_sample_span(Step& step) {
  const StackSample* most = step.evidence.longest_sample();
  if (most == nullptr || most->count < 2 || 4 * most->time < step.root().duration() || most->site.empty()) {
    return;
  }
  const Nanos middle = most->last_seen - (most->time / 2);
  NodeIndex around = kRoot;
  for (NodeIndex index = 1; index < step.tree.nodes.size(); ++index) {
    const Node& node = step.tree.nodes[index];
    const bool holds = node.thread == step.root().thread && !node.async && !node.on_device &&
                       node.start <= middle && middle < node.end;
    // A phase's span can be as long as the one range in it.
    if (holds && (node.duration() < step.tree.nodes[around].duration() || node.parent == around)) {
      around = index;
    }
  }
  Node& parent = step.tree.nodes[around];
  // A recorded op shows the time already.
  if (parent.kind == Kind::Op || middle >= parent.end) {
    return;
  }
  const Interval seen{std::max(most->last_seen - most->time, parent.start),
                      std::min(most->last_seen, parent.end)};
  const Nanos self = std::min(seen.end - seen.start, parent.self);
  parent.self -= self;
  step.tree.nodes.push_back({.start = seen.start,
                             .end = seen.end,
                             .self = self,
                             .name = &step.tree.sample_name.emplace(shown(most->site)),
                             .parent = around,
                             .thread = step.root().thread,
                             .kind = Kind::Python});
}

}  // namespace otelprof
