#include "assemble/device_join.h"

#include <algorithm>
#include <optional>

namespace otelprof {
namespace {

constexpr size_t kMaxThreads = 4096;

// Finds the innermost range that was open on a thread at some time.
class RangeIndex {
 public:
  explicit RangeIndex(const Step& step) : nodes_(step.tree.nodes) {
    for (NodeIndex node = 1; node < nodes_.size(); ++node) {
      if (!nodes_[node].async && !nodes_[node].on_device) {
        by_thread_[nodes_[node].thread].push_back(node);
      }
    }
  }

  [[nodiscard]] std::optional<NodeIndex> find(ThreadId thread, Nanos time) const {
    const auto ranges = by_thread_.find(thread);
    if (ranges == by_thread_.end()) {
      return std::nullopt;
    }
    const auto after = std::ranges::upper_bound(ranges->second, time, {},
                                                [&](NodeIndex node) { return nodes_[node].start; });
    NodeIndex node = after != ranges->second.begin() ? *(after - 1) : kRoot;
    while (node != kRoot && nodes_[node].end < time) {
      node = nodes_[node].parent;
    }
    return node != kRoot ? std::optional(node) : std::nullopt;
  }

 private:
  const std::vector<Node>& nodes_;
  std::unordered_map<ThreadId, std::vector<NodeIndex>> by_thread_;
};

}  // namespace

void DeviceJoin::add(const Stamp& stamp, const ThreadSeen& seen) {
  const auto after = threads_.upper_bound({seen.handle, INT64_MAX});
  if (after != threads_.begin() && std::prev(after)->first.first == seen.handle &&
      std::prev(after)->second == stamp.thread) {
    return;
  }
  // Threads that are still running are added again in the next pass.
  if (threads_.size() >= kMaxThreads) {
    threads_.clear();
  }
  threads_[{seen.handle, stamp.time}] = stamp.thread;
}

bool DeviceJoin::has_room() {
  losses_.add("gpu_records", "queue_full", records_ >= kMaxRecords ? 1 : 0);
  return records_ < kMaxRecords;
}

void DeviceJoin::add(const Launch& launch) {
  // The driver's call shares the id of the runtime's that made it.
  if (by_correlation_.contains(launch.correlation) || !has_room()) {
    return;
  }
  auto thread = threads_.upper_bound({launch.handle, launch.time});
  if (thread != threads_.begin() && std::prev(thread)->first.first == launch.handle) {
    --thread;
  }
  const bool known = thread != threads_.end() && thread->first.first == launch.handle;
  const auto added = launches_.emplace(launch.time, Pending{launch.correlation, known ? thread->second : 0});
  by_correlation_[launch.correlation] = added;
  ++records_;
  while (const auto early = unmatched_.extract(launch.correlation)) {
    --records_;
    answer(added->second, early.mapped());
  }
}

void DeviceJoin::add(const LaunchedWork& work) {
  if (const auto launch = by_correlation_.find(work.correlation); launch != by_correlation_.end()) {
    answer(launch->second->second, work);
  } else if (has_room()) {
    ++records_;
    unmatched_.emplace(work.correlation, work);
  }
}

void DeviceJoin::answer(Pending& launch, const LaunchedWork& work) {
  launch.answered = true;
  if (!work.lost && has_room()) {
    ++records_;
    launch.work.push_back(work.work);
  }
}

bool DeviceJoin::has_all_of(const Step& step) const {
  return delivered_ >= step.root().end &&
         std::all_of(launches_.lower_bound(step.root().start), launches_.upper_bound(step.root().end),
                     [](const auto& launch) { return launch.second.answered; });
}

void DeviceJoin::complete(const Step& step, Nanos others_from,
                          const std::function<void(NodeIndex, const DeviceWork&)>& add) {
  const Node root = step.root();
  const RangeIndex ranges(step);
  std::vector<std::pair<NodeIndex, DeviceWork>> found;
  const auto stray = [&](DeviceWork work) {
    work.launched = false;
    found.emplace_back(kRoot, work);
  };
  for (auto launch = launches_.begin(); launch != launches_.end() && launch->first < root.end;) {
    const auto& [time, pending] = *launch;
    const bool during = time >= root.start;
    const std::optional<NodeIndex> range = during ? ranges.find(pending.thread, time) : std::nullopt;
    if (time >= others_from && !range && (!during || pending.thread != root.thread)) {
      ++launch;
      continue;
    }
    for (const DeviceWork& work : pending.work) {
      during ? (void)found.emplace_back(range.value_or(kRoot), work) : stray(work);
    }
    records_ -= 1 + pending.work.size();
    by_correlation_.erase(pending.correlation);
    launch = launches_.erase(launch);
  }
  // Work starts after its launch, so a launch for this can no longer come.
  records_ -= std::erase_if(unmatched_, [&](const auto& entry) {
    const LaunchedWork& each = entry.second;
    const bool due =
        each.work.start < root.end && (each.work.start < delivered_ || each.work.start < root.start);
    if (due && !each.lost) {
      stray(each.work);
    }
    return due;
  });
  for (const auto& [node, work] : found) {
    add(node, work);
  }
}

}  // namespace otelprof
