#include <algorithm>
#include <unordered_map>
#include <utility>
#include <vector>

#include "trace/shape.h"

namespace otelprof {
namespace {

// A stretch with nothing in it gets a span only if it is this part of its phase.
constexpr Nanos kNotableFraction = 10;

bool marks_phase(const Node& node) {
  return node.kind == Kind::Annotation && node.name->marks != Phase::Other;
}

class PhaseSpans {
 public:
  explicit PhaseSpans(Step& step) : nodes_(step.tree.nodes), thread_(step.root().thread) {}

  void add(const std::vector<InferredPhase>& inferred) {
    list_children();
    const auto recorded = static_cast<NodeIndex>(nodes_.size());
    for (const InferredPhase& phase : inferred) {
      cover(kRoot, phase);
    }
    for (NodeIndex node = 1; node < recorded; ++node) {
      if (marks_phase(nodes_[node]) && nodes_[node].thread == thread_ && !inside_phase_like(node)) {
        adopt(add_span(nodes_[node].parent, {nodes_[node].name->marks, nodes_[node].start, nodes_[node].end}),
              node);
      }
    }
    for (Node& node : nodes_) {
      node.self = std::clamp<Nanos>(node.self, 0, node.duration());
    }
  }

 private:
  // Only ranges that are not ops can hold a phase, so only their children are listed.
  void list_children() {
    nodes_[kRoot].self = nodes_[kRoot].duration();
    for (NodeIndex index = 1; index < nodes_.size(); ++index) {
      const Node& node = nodes_[index];
      if (node.thread == thread_ && !node.on_device && nodes_[node.parent].kind != Kind::Op) {
        children_[node.parent].push_back(index);
        nodes_[kRoot].self -= node.parent == kRoot && !node.async ? node.duration() : 0;
      }
    }
    // Those that start-up has adopted come last.
    for (auto& [parent, children] : children_) {
      std::ranges::sort(children, {}, [&](NodeIndex node) { return std::pair(nodes_[node].start, node); });
    }
  }

  // An optimizer that wraps another is one phase, and batches fetched in evaluation are evaluation.
  [[nodiscard]] bool inside_phase_like(NodeIndex node) const {
    for (NodeIndex above = nodes_[node].parent; above != kRoot; above = nodes_[above].parent) {
      const Name& name = *nodes_[above].name;
      if (nodes_[above].kind == Kind::Phase) {
        return name.labels == Phase::Eval || name.labels == nodes_[node].name->marks;
      }
    }
    return false;
  }

  // Covers the phase with spans under `parent`, around the children that cannot move under one.
  void cover(NodeIndex parent, const InferredPhase& phase) {
    const std::vector<NodeIndex>& children = children_[parent];
    const Nanos end = std::min(phase.end, nodes_[parent].end);
    Nanos from = std::max(phase.start, nodes_[parent].start);
    auto child =
        std::ranges::lower_bound(children, from, {}, [&](NodeIndex node) { return nodes_[node].start; });
    child -= child != children.begin() ? 1 : 0;
    std::vector<NodeIndex> run;
    for (; child != children.end() && nodes_[*child].start < end; ++child) {
      const Node node = nodes_[*child];
      const bool within = node.start >= phase.start && (node.end <= end || node.async);
      if (within && (phase.phase != Phase::Forward || !marks_phase(node))) {
        run.push_back(*child);
      } else if (node.end > from && !node.async) {
        add_run(parent, phase, from, node.start, std::exchange(run, {}));
        if (!within && node.kind != Kind::Op) {
          cover(*child, phase);
        }
        from = node.end;
      }
    }
    add_run(parent, phase, from, end, run);
  }

  void add_run(NodeIndex parent, const InferredPhase& phase, Nanos from, Nanos to,
               const std::vector<NodeIndex>& run) {
    if (to <= from || (run.empty() && (to - from) * kNotableFraction < phase.end - phase.start)) {
      return;
    }
    const NodeIndex span = add_span(parent, {phase.phase, from, to});
    for (const NodeIndex node : run) {
      adopt(span, node);
    }
  }

  NodeIndex add_span(NodeIndex parent, const InferredPhase& phase) {
    nodes_[parent].self -= phase.end - phase.start;
    nodes_.push_back({.start = phase.start,
                      .end = phase.end,
                      .self = phase.end - phase.start,
                      .name = &phase_name(phase.phase),
                      .parent = parent,
                      .thread = thread_,
                      .kind = Kind::Phase});
    return static_cast<NodeIndex>(nodes_.size() - 1);
  }

  void adopt(NodeIndex span, NodeIndex node) {
    const Nanos time = nodes_[node].async ? 0 : nodes_[node].duration();
    nodes_[std::exchange(nodes_[node].parent, span)].self += time;
    nodes_[span].self -= time;
  }

  std::vector<Node>& nodes_;
  ThreadId thread_;
  std::unordered_map<NodeIndex, std::vector<NodeIndex>> children_;
};

}  // namespace

void add_phase_spans(Step& step) { PhaseSpans(step).add(step.phases.inferred()); }

}  // namespace otelprof
