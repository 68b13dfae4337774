#include <algorithm>
#include <map>
#include <span>

#include "model/stacks.h"
#include "trace/shape.h"

namespace otelprof {
namespace {

constexpr size_t kMaxSpans = 64;
// One sample could have hit a statement that took no time.
constexpr size_t kLeastSamples = 2;

struct Seen {
  Nanos at = 0;
  Nanos time = 0;
  const StackSample* sample = nullptr;
};

// Time in a span of the step's thread that none of its children covers.
struct Uncovered {
  NodeIndex parent = kRoot;
  Interval when;
};

struct Stretch {
  Uncovered place;
  SampledCode code;
};

bool runs_on(const Node& node, ThreadId thread) {
  return node.thread == thread && !node.async && !node.on_device;
}

std::vector<Seen> moments_of(const Step& step) {
  std::vector<Seen> seen;
  for (const StackSample& sample : step.evidence.samples) {
    for (const SampleMoment& moment : sample.moments) {
      if (sample.thread.empty() && !sample.site.empty()) {
        seen.push_back({moment.at, moment.time, &sample});
      }
    }
  }
  std::ranges::sort(seen, {}, &Seen::at);
  return seen;
}

// A recorded op explains its own time.
std::vector<Uncovered> uncovered_in(const std::vector<Node>& nodes, Nanos least) {
  std::map<NodeIndex, std::vector<Interval>> children;
  const ThreadId thread = nodes[kRoot].thread;
  for (NodeIndex index = 0; index < nodes.size(); ++index) {
    const Node& node = nodes[index];
    if (runs_on(node, thread) && node.self >= least && node.kind <= Kind::Module && node.kind != Kind::Op &&
        node.kind != Kind::Collective) {
      children[index].push_back({node.end, node.end});
    }
  }
  for (NodeIndex index = 1; index < nodes.size(); ++index) {
    const auto parent = children.find(nodes[index].parent);
    if (parent != children.end() && runs_on(nodes[index], thread)) {
      parent->second.push_back({nodes[index].start, nodes[index].end});
    }
  }
  std::vector<Uncovered> found;
  for (auto& [parent, own] : children) {
    std::ranges::sort(own, {}, &Interval::start);
    Nanos from = nodes[parent].start;
    for (const Interval& child : own) {
      if (const Nanos to = std::min(child.start, nodes[parent].end); to - from >= least) {
        found.push_back({parent, {from, to}});
      }
      from = std::max(from, child.end);
    }
  }
  return found;
}

SampledCode most_seen(std::span<const Seen> run) {
  std::map<const StackSample*, size_t> counts;
  for (const Seen& each : run) {
    ++counts[each.sample];
  }
  const auto [sample, count] = *std::ranges::max_element(counts, {}, [](auto& each) { return each.second; });
  return {.site = sample->site,
          .inner = sample->inner,
          .share = static_cast<double>(count) / static_cast<double>(run.size())};
}

// A stretch ends where the next two samples agree on another line. Lines that alternate faster than that
// share one.
void divide(const Uncovered& gap, std::span<const Seen> seen, std::vector<Stretch>& stretches) {
  Nanos from = std::max(gap.when.start, seen.front().at - seen.front().time);
  for (size_t first = 0, next = 1; first < seen.size(); ++next) {
    const bool is_last = next == seen.size();
    if (is_last || (next + 1 < seen.size() && seen[next].sample->site == seen[next + 1].sample->site &&
                    seen[next].sample->site != seen[next - 1].sample->site)) {
      const Nanos to = is_last ? std::min(gap.when.end, seen.back().at + seen.back().time)
                               : seen[next].at - ((seen[next].at - seen[next - 1].at) / 2);
      if (next - first >= kLeastSamples) {
        stretches.push_back({{gap.parent, {from, to}}, most_seen(seen.subspan(first, next - first))});
      }
      from = to;
      first = next;
    }
  }
}

}  // namespace

void add_sampled_spans(Step& step) {
  const std::vector<Seen> seen = moments_of(step);
  if (seen.size() < kLeastSamples) {
    return;
  }
  Tree& tree = step.tree;
  std::vector<Stretch> stretches;
  for (const Uncovered& gap : uncovered_in(tree.nodes, kMillisecond)) {
    const auto first = std::ranges::lower_bound(seen, gap.when.start, {}, &Seen::at);
    if (const auto last = std::ranges::lower_bound(seen, gap.when.end, {}, &Seen::at); first != last) {
      divide(gap, {first, last}, stretches);
    }
  }
  std::ranges::sort(stretches, std::greater(), [](const Stretch& each) { return each.place.when.length(); });
  stretches.resize(std::min(stretches.size(), kMaxSpans));
  for (auto& [place, code] : stretches) {
    const Nanos self = std::min(place.when.length(), tree.nodes[place.parent].self);
    tree.nodes[place.parent].self -= self;
    tree.nodes.push_back({.start = place.when.start,
                          .end = place.when.end,
                          .self = self,
                          .name = &tree.sampled_names.emplace_back(code.site.shown()),
                          .parent = place.parent,
                          .thread = step.root().thread,
                          .kind = Kind::Python});
    tree.add_detail(static_cast<NodeIndex>(tree.nodes.size() - 1), std::move(code));
  }
}

}  // namespace otelprof
