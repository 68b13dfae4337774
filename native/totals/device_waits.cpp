#include "totals/device_waits.h"

#include <algorithm>
#include <map>
#include <utility>

#include "model/range_index.h"
#include "model/stacks.h"
#include "totals/costliest.h"

namespace otelprof {
namespace {

constexpr size_t kMaxHostCosts = 512;
// A longer wait for a launch has another reason than the launch's own cost.
constexpr Nanos kLongestLaunch = 500 * kMicrosecond;

bool contains(std::string_view text, std::string_view part) { return text.find(part) != text.npos; }

Site line_of(const Tree& tree, NodeIndex node) {
  const auto* op = tree.find_detail<OpFacts>(node);
  const auto* module = tree.find_detail<ModuleFacts>(node);
  const Callers* callers = op != nullptr ? op->callers.get() : nullptr;
  callers = module != nullptr ? module->callers.get() : callers;
  return callers != nullptr && looks_like_users(callers->user.file) ? callers->user : Site{};
}

// Names a node as the user knows it: by the op that they called, and not by one deep inside that.
HostCost host_activity(const Tree& tree, NodeIndex node) {
  HostCost found{.kind = "python"};
  if (tree.nodes[node].kind == Kind::Runtime || tree.nodes[node].on_device) {
    found.call = tree.nodes[node].name->text;
  }
  for (; node != kRoot; node = tree.nodes[node].parent) {
    const Kind kind = tree.nodes[node].kind;
    const Name& name = *tree.nodes[node].name;
    const Phase phase = kind == Kind::Phase ? name.labels : name.marks;
    if (phase == Phase::Data || phase == Phase::Gc || phase == Phase::Compile) {
      return {.kind = "phase", .name = kPhaseLabels[index(phase)]};
    }
    const bool is_op = kind == Kind::Op && !name.text.starts_with(kAutogradEnginePrefix);
    const bool is_range = kind == Kind::Annotation || kind == Kind::Collective || kind == Kind::Phase;
    if ((is_op && (found.kind != "op" || name.text.starts_with("aten::"))) ||
        (is_range && found.kind == "python" && found.site.empty())) {
      found.kind = is_op ? "op" : "range";
      found.name = name.text;
    }
    found.site = found.site.empty() ? line_of(tree, node) : found.site;
  }
  return found;
}

// A live step has no range for Python, but its stack samples may have a line.
Site sampled_line(const Step& step) {
  const StackSample* longest = nullptr;
  for (const StackSample& each : step.evidence.samples) {
    if (each.thread.empty() && !each.inside_op && each.phase == Phase::Other &&
        (longest == nullptr || each.time > longest->time)) {
      longest = &each;
    }
  }
  return longest != nullptr ? longest->site : Site{};
}

HostCost once(Interval interval, int64_t amount = 0) {
  return {.count = 1, .time = interval.length(), .amount = amount, .longest = {interval}};
}

std::string add_cost(SortedMap<HostCost>& table, const HostCost& cause, const HostCost& figures) {
  const std::string key = std::string(cause.kind) + cause.name + "\n" + cause.call + "\n" + cause.site.key();
  table.try_emplace(key, cause).first->second += figures;
  return key;
}

class WaitFinder {
 public:
  WaitFinder(const Step& step, int64_t device, DeviceWaits& waits)
      : step_(step), tree_(step.tree), ranges_(step.tree), waits_(waits) {
    for (NodeIndex node = 1; node < tree_.nodes.size(); ++node) {
      const auto* work = tree_.nodes[node].is_device_work() ? tree_.find_detail<DeviceWork>(node) : nullptr;
      if (work != nullptr && work->device == device) {
        work_.emplace_back(node, work);
        add_if_copy(node, *work);
        if (work->kind == Kind::Kernel) {
          by_kernel_[tree_.nodes[node].name->text] += once({work->start, work->end});
        }
      } else if (is_sync_call(tree_.nodes[node])) {
        syncs_.push_back(node);
      }
    }
    std::ranges::sort(work_, {}, [](const auto& each) { return each.second->start; });
    std::ranges::sort(syncs_, {}, [&](NodeIndex node) { return tree_.nodes[node].start; });
  }

  void explain(const std::vector<Interval>& idle) {
    for (const Interval& gap : idle) {
      add_syncs_until(gap.start);
      explain(gap);
    }
    add_syncs_until(INT64_MAX);
    for (const auto& [place, total] : by_node_) {
      const auto [node, launch] = place;
      HostCost cost = host_activity(tree_, node);
      if (cost.kind == "python" && cost.site.empty()) {
        cost.site = sampled_line(step_);
        cost.name = cost.site.empty() ? host_activity(tree_, launch).name : "";
      }
      add_cost(waits_.gaps, cost, total);
    }
    for (const auto& [name, total] : by_kernel_) {
      add_cost(waits_.kernels, {.kind = "kernel", .name = std::string(name)}, total);
    }
  }

 private:
  static bool is_sync_call(const Node& node) {
    return (node.kind == Kind::Runtime || node.kind == Kind::Other) &&
           contains(node.name->text, "Synchronize");
  }

  void add_if_copy(NodeIndex node, const DeviceWork& work) {
    if (work.kind != Kind::Memcpy) {
      return;
    }
    const NodeIndex launch = tree_.nodes[node].parent;
    if (contains(work.name, "Pageable")) {
      add_cost(waits_.pageable_copies, host_activity(tree_, node),
               once({work.start, work.end}, std::max<int64_t>(work.bytes, 0)));
    }
    // A call that outlasted its own copy to the host has waited for all the work before that.
    if (launch != kRoot && contains(work.name, "DtoH") && tree_.nodes[launch].end >= work.end) {
      syncs_.push_back(launch);
    }
  }

  // Had the host not waited, it would have been that far ahead, and later gaps of that length would not be.
  void add_syncs_until(Nanos time) {
    for (; next_sync_ < syncs_.size() && tree_.nodes[syncs_[next_sync_]].start <= time; ++next_sync_) {
      const Node& sync = tree_.nodes[syncs_[next_sync_]];
      const Nanos waited = std::min(sync.end, time) - std::max(sync.start, waited_until_);
      if (waited > waits_.lost_lead) {
        HostCost cost = host_activity(tree_, syncs_[next_sync_]);
        cost.site = cost.site.empty() ? step_.gpu.wait_site : cost.site;
        waits_.last_sync =
            add_cost(waits_.syncs, cost, {.count = 1, .amount = waited, .longest = {{sync.start, sync.end}}});
        waits_.lost_lead = waited;
        waited_until_ = sync.end;
      }
    }
  }

  void explain(const Interval& gap) {
    const auto next =
        std::ranges::lower_bound(work_, gap.end, {}, [](const auto& each) { return each.second->start; });
    const DeviceWork* work = next != work_.end() ? next->second : nullptr;
    const NodeIndex launch = work != nullptr ? tree_.nodes[next->first].parent : kRoot;
    // Work that had been launched already was held up by the device, and not by the host.
    if (work != nullptr && work->launched_at != 0 && work->launched_at <= gap.start) {
      return;
    }
    const Nanos length = gap.end - gap.start;
    if (const auto sync = waits_.syncs.find(waits_.last_sync); sync != waits_.syncs.end()) {
      sync->second.time += std::min(length, waits_.lost_lead);
    }
    waits_.lost_lead -= std::min(length, waits_.lost_lead);
    if (work != nullptr && work->kind == Kind::Kernel && work->start == gap.end &&
        work->end - work->start < length && length < kLongestLaunch) {
      HostCost cost = host_activity(tree_, launch);
      cost.call.clear();
      add_cost(waits_.small_kernels, cost, once(gap, work->end - work->start));
    } else {
      divide(gap, launch);
    }
  }

  // Gives each moment to the innermost range of the launching thread, or else of the step's own.
  void divide(Interval gap, NodeIndex launch) {
    const ThreadId own = step_.root().thread;
    const ThreadId thread = tree_.nodes[launch].thread;
    for (Nanos end = 0; gap.start < gap.end; gap.start = end) {
      const Nanos time = gap.start + 1;
      const NodeIndex node = ranges_.find(thread, time).value_or(ranges_.find(own, time).value_or(kRoot));
      end = std::min({gap.end, node != kRoot ? tree_.nodes[node].end : INT64_MAX,
                      ranges_.next_start(thread, time), ranges_.next_start(own, time)});
      by_node_[{node, node == kRoot ? launch : kRoot}] += once({gap.start, end});
    }
  }

  const Step& step_;
  const Tree& tree_;
  RangeIndex ranges_;
  DeviceWaits& waits_;
  std::vector<std::pair<NodeIndex, const DeviceWork*>> work_;
  std::vector<NodeIndex> syncs_;
  size_t next_sync_ = 0;
  Nanos waited_until_ = INT64_MIN;
  // By the range that the host was in and, if it was in none, by the launch that followed.
  std::map<std::pair<NodeIndex, NodeIndex>, HostCost> by_node_;
  std::map<std::string_view, HostCost> by_kernel_;
};

}  // namespace

void Longest::offer(const Longest& other) {
  if (other.interval.length() > interval.length()) {
    *this = other;
  }
}

void HostCost::operator+=(const HostCost& other) {
  longest.offer(other.longest);
  count += other.count;
  time += other.time;
  amount += other.amount;
}

void DeviceWaits::add(const Step& step, int64_t device, const std::vector<Interval>& idle) {
  ++steps;
  WaitFinder(step, device, *this).explain(idle);
  for (SortedMap<HostCost>* table : {&gaps, &small_kernels, &syncs, &pageable_copies, &kernels}) {
    keep_costliest(*table, kMaxHostCosts, [](const HostCost& each) { return each.time; });
  }
  has_unpublished = true;
}

void DeviceWaits::note_published(TraceId trace, Nanos unix_offset) {
  if (!std::exchange(has_unpublished, false)) {
    return;
  }
  const auto note = [&](Longest& each) {
    if (!each.is_published) {
      each = {{each.interval.start + unix_offset, each.interval.end + unix_offset}, trace, true};
    }
  };
  note(longest_exposed);
  for (SortedMap<HostCost>* table : {&gaps, &small_kernels, &syncs, &pageable_copies, &kernels}) {
    for (auto& [key, cost] : *table) {
      note(cost.longest);
    }
  }
}

}  // namespace otelprof
