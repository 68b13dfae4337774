// One step's tree and totals. It belongs to the drain thread.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <unordered_map>
#include <unordered_set>
#include <utility>
#include <variant>
#include <vector>

#include "convert/names.h"
#include "convert/node.h"
#include "convert/phase_clock.h"
#include "record/events.h"

namespace otelprof {

struct OpTotal {
  uint64_t calls = 0;
  Nanos self = 0;
  Nanos device = 0;

  void operator+=(const OpTotal& other) {
    *this = {calls + other.calls, self + other.self, device + other.device};
  }
};

using WorkByUnit = std::map<std::string, double, std::less<>>;

struct DeviceUse {
  const char* type = nullptr;
  std::vector<Interval> compute;
  std::vector<Interval> collectives;
  // The union of both, once the step has all its work.
  std::vector<Interval> busy;
};

// How much of a step's work on devices was recorded.
enum class Capture : uint8_t { None, Partial, Whole };

// What marks on the job's stream say.
struct DeviceTiming {
  // When the device passed the step's edges, or 0.
  Nanos start = 0;
  Nanos end = 0;
  bool awaited = false;
  // The part of the step in which the device is known to have been behind its host.
  Nanos behind = 0;
  Nanos behind_until = 0;
};

// A block of memory, or a request for one, and what asked for it.
struct Holding {
  uint64_t bytes = 0;
  OtelprofDevice device{};
  TensorId id = 0;
  Nanos time = 0;
  std::string op;
  std::string module;
};

struct Exhaustion {
  Holding request;
  std::vector<Holding> largest_live;
};

struct MemorySummary {
  Footprint footprint;
  uint64_t activations = 0;
  uint64_t peak = 0;
  std::string peak_op;
  std::string peak_module;
};

struct StepMemory : MemorySummary {
  // Of the step's own allocations.
  uint64_t live = 0;
  std::vector<Holding> largest;
  // The ids that some op took as a tensor.
  std::unordered_set<TensorId> tensors;
  std::optional<Exhaustion> exhaustion;
};

struct Failure {
  std::string type;
  std::string message;
  std::string stack;
};

struct Stall {
  std::string explanation;
  std::string stacks;
  std::vector<std::string> open_ranges;
};

// The time for which an overdue step's thread was seen at one line of the user's code.
struct Sighting {
  std::string site;
  std::string stack;
  Phase phase = Phase::Other;
  bool inside_op = false;
  int samples = 0;
  Nanos time = 0;
  Nanos last_seen = 0;
};

enum class Cause : uint8_t { Data, Gc, Compile, Collective, Op, Gpu, Code, Unknown };
inline constexpr std::array kCauseLabels{"data", "gc",  "compile", "collective",
                                         "op",   "gpu", "code",    "unknown"};

struct Verdict {
  Cause cause = Cause::Unknown;
  Nanos usual = 0;
  std::string explanation;
  // Where the cause is a line of code.
  std::string stack;
};

// What the watchdog has done about a step while it was open.
struct Watch {
  // The level in force. Ops count from when the step became overdue, but not during a heartbeat.
  Level level = Level::Steps;
  bool overdue = false;
  bool over_budget = false;
  Nanos last_sample = 0;
  Nanos next_sample = 0;
  Nanos stalled_at = 0;
};

struct Step {
  Step(const Stamp& stamp, const StepBegin& begin)
      : begin(begin),
        name(stamp.text),
        nodes{{.start = stamp.time, .end = stamp.time, .thread = stamp.thread}},
        phases(stamp.time),
        records_ops(begin.plan.level != Level::Steps),
        last_activity(stamp.time),
        watch{.level = begin.plan.level} {}

  Node& root() { return nodes[kRoot]; }
  [[nodiscard]] const Node& root() const { return nodes[kRoot]; }

  // What the histogram and the baseline see: evaluation and checkpoints are not a regression.
  [[nodiscard]] Nanos work_time() const {
    return root().duration() - phases.times()[index(Phase::Eval)] - phases.times()[index(Phase::Checkpoint)];
  }

  // It takes details.
  [[nodiscard]] bool is_deep() const { return (begin.plan.level == Level::Deep && records_ops) || replayed; }

  // Loading a model runs ops too, but no matrix product and no backward pass.
  [[nodiscard]] bool ran_a_model() const { return model_ops != 0 || phases.saw_backward(); }

  // Its op totals cover all of it.
  [[nodiscard]] bool fully_recorded() const { return begin.plan.level != Level::Steps && !has_gaps; }

  void add_detail(NodeIndex node, Detail detail) {
    details.push_back({std::move(detail), nodes[node].details});
    nodes[node].details = static_cast<uint32_t>(details.size());
  }

  void add_device_time(NodeIndex op, Nanos time) {
    ops[nodes[op].name].device += time;
    if (auto* known = find_detail<DeviceTime>(op)) {
      known->time += time;
    } else {
      add_detail(op, DeviceTime{time});
    }
  }

  template <class T>
  [[nodiscard]] const T* find_detail(NodeIndex node) const {
    for (uint32_t link = nodes[node].details; link != 0; link = details[link - 1].older) {
      if (const T* found = std::get_if<T>(&details[link - 1].detail)) {
        return found;
      }
    }
    return nullptr;
  }

  template <class T>
  T* find_detail(NodeIndex node) {
    return const_cast<T*>(std::as_const(*this).find_detail<T>(node));
  }

  // Oldest first.
  template <class Visit>
  void for_each_detail(const Node& node, Visit visit) const {
    std::vector<uint32_t> links;
    for (uint32_t link = node.details; link != 0; link = details[link - 1].older) {
      links.push_back(link);
    }
    for (; !links.empty(); links.pop_back()) {
      std::visit(visit, details[links.back() - 1].detail);
    }
  }

  StepBegin begin;
  Name name;
  std::vector<Node> nodes;
  std::vector<DetailLink> details;
  std::unordered_map<const Name*, OpTotal> ops;
  PhaseClock phases;

  std::unordered_map<const Name*, OpTotal> kernels;
  std::map<int64_t, DeviceUse> devices;
  std::vector<DeviceMemory> device_memory;
  DeviceTiming device_timing;
  Capture capture = Capture::None;
  uint64_t launches = 0;
  // Reported while it was open.
  uint64_t launches_so_far = 0;

  // It comes from a recorded profile, and its times are Unix times already.
  bool replayed = false;
  bool disturbed = false;
  bool records_ops;
  bool has_gaps = false;
  // Counts of what the callbacks saw, from which their cost follows.
  uint64_t ops_seen = 0;
  uint64_t ranges_seen = 0;
  uint64_t model_ops = 0;
  uint64_t compilations = 0;

  // Both are 0 until the step has seen work of the job's own.
  Nanos first_work = 0;
  Nanos last_work = 0;
  Nanos last_activity;
  int open_ops = 0;
  // The open backward pass, under which autograd's own threads hang their ops.
  NodeIndex backward = kRoot;
  std::string last_collective;
  std::string compile_reason;

  // These fill at level `deep`.
  StepMemory memory;
  uint64_t flops = 0;
  size_t detail_bytes = 0;
  // The last op that had each of autograd's numbers, which is the one that made that node.
  std::map<std::pair<uint64_t, int64_t>, NodeIndex> forward_ops;

  Watch watch;
  std::vector<Sighting> sightings;
  // Of the span that stands for the longest of them.
  std::optional<Name> sighted;
  std::optional<Failure> failure;
  std::optional<Stall> stall;
  std::optional<Verdict> verdict;
};

}  // namespace otelprof
