#include "assemble/device.h"

#include <algorithm>

namespace otelprof {
namespace {

// Adds the parts of `intervals` that `covers` leaves out. Both are sorted, with no overlap.
void add_uncovered(const std::vector<Interval>& intervals, const std::vector<Interval>& covers,
                   std::vector<Interval>& uncovered) {
  for (Interval rest : intervals) {
    for (auto cover = std::ranges::upper_bound(covers, rest.start, {}, &Interval::end);
         cover != covers.end() && cover->start < rest.end; ++cover) {
      if (cover->start > rest.start) {
        uncovered.push_back({rest.start, cover->start});
      }
      rest.start = cover->end;
    }
    if (rest.start < rest.end) {
      uncovered.push_back(rest);
    }
  }
}

}  // namespace

NodeIndex add_device_work(Step& step, NodeIndex launch, const DeviceWork& work, const Name& name, bool room) {
  const Nanos time = work.end - work.start;
  const Node node{.start = work.start,
                  .end = work.end,
                  .self = time,
                  .name = &name,
                  .parent = launch,
                  .thread = work.launched ? step.tree.nodes[launch].thread : 0,
                  .kind = work.kind,
                  .on_device = true};
  if (node.is_device_work()) {
    ++step.gpu.launches;
    DeviceUse& use = step.gpu.devices[work.device];
    use.type = work.device_type;
    (name.collective_kernel ? use.collectives : use.compute).push_back({work.start, work.end});
    if (work.kind == Kind::Kernel) {
      step.gpu.kernels[&name] += {.calls = 1, .device = time};
    }
    if (name.collective_kernel) {
      step.evidence.last_collective = name.text;
    }
    NodeIndex op = launch;
    while (op != kRoot && step.tree.nodes[op].kind != Kind::Op) {
      op = step.tree.nodes[op].parent;
    }
    if (op != kRoot) {
      step.add_device_time(op, time);
    }
  }
  if (!room) {
    ++step.tree.nodes[launch].folded;
    return kRoot;
  }
  const auto index = static_cast<NodeIndex>(step.tree.nodes.size());
  step.tree.nodes.push_back(node);
  step.tree.add_detail(index, work);
  return index;
}

void finish_device_work(Step& step, std::vector<Interval>& waits) {
  for (auto& [device, use] : step.gpu.devices) {
    use.compute = united(std::move(use.compute));
    use.busy = use.compute;
    use.busy.insert(use.busy.end(), use.collectives.begin(), use.collectives.end());
    use.busy = united(std::move(use.busy));
    add_uncovered(united(std::move(use.collectives)), use.compute, waits);
  }
  if (waits.empty()) {
    return;
  }
  waits = united(std::move(waits));
  Nanos waiting = 0;
  for (const Interval& wait : waits) {
    waiting +=
        std::max<Nanos>(std::min(wait.end, step.root().end) - std::max(wait.start, step.root().start), 0);
  }
  std::erase_if(waits, [&](const Interval& wait) { return wait.end <= step.root().end; });
  step.phases.waited_on_device(waiting);
}

void add_device_event(Step& step, const DeviceEvent& event, bool open) {
  DeviceTiming& timing = step.gpu.timing;
  timing.start = event.begins == step.begin.id ? event.passed : timing.start;
  if (event.ends == timing.ends_with) {
    timing.end = event.passed;
    timing.awaited = event.passed == 0;
  }
  const Nanos from = std::max({event.recorded, step.root().start, timing.behind_until});
  if (const Nanos until = open ? event.passed : std::min(event.passed, step.root().end); until > from) {
    timing.behind += until - from;
    timing.behind_until = until;
  }
}

}  // namespace otelprof
