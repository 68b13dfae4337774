// The summary's figures for a step. They leave out start-up, and steps that were slow or failed.
#pragma once

#include <algorithm>
#include <functional>

#include "totals/sampled_lines.h"

namespace otelprof {

// Once a table is full, its cheaper half is summed under `other`.
template <class Value, class Cost>
void keep_costliest(SortedMap<Value>& table, size_t limit, Cost cost) {
  if (table.size() <= limit) {
    return;
  }
  Value& other = table["other"];
  std::vector<typename SortedMap<Value>::iterator> entries;
  for (auto entry = table.begin(); entry != table.end(); ++entry) {
    if (&entry->second != &other) {
      entries.push_back(entry);
    }
  }
  std::ranges::sort(entries, std::greater(), [&](auto entry) { return cost(entry->second); });
  for (; entries.size() > limit / 2; entries.pop_back()) {
    other += entries.back()->second;
    table.erase(entries.back());
  }
}

inline Nanos cost_of(const OpTotal& total) { return total.self + total.device; }

// All but `self` include the submodules.
struct ModuleTotal {
  std::string class_name;
  Nanos forward = 0;
  Nanos backward = 0;
  Nanos self = 0;
  Nanos device = 0;
  // What its forward passes allocated, and had not freed when they returned.
  int64_t activations = 0;

  void operator+=(const ModuleTotal& other);
};

// Adds a deep step's modules, by path.
void add_modules(const Step& step, SortedMap<ModuleTotal>& totals);

// The steps of one kind, and how regularly they come.
struct KindTotal {
  // Of the latest one.
  Counts counts;
  // The model that such steps run, if they infer.
  std::string inference;
  bool evaluates = false;
  uint64_t steps = 0;
  PhaseTimes phases{};
  // In steps: the last one's place and its distance from the one before, and how often that distance
  // repeated.
  uint64_t last = 0;
  uint64_t period = 0;
  uint64_t repeats = 0;
};

// The samples that found a `DataLoader`'s worker at one line.
struct WorkerLine {
  void operator+=(const WorkerLine& other) {
    inner = other.inner;
    running += other.running;
    blocked += other.blocked;
  }

  std::string inner;
  uint64_t running = 0;
  uint64_t blocked = 0;
};

struct UsualSteps {
  // `ordinal` counts all steps of the name.
  void add(const Step& step, uint64_t ordinal);
  void add_sample(const Step& step);
  // Takes back what `add` has added.
  void remove(const UsualSteps& share);

  uint64_t steps = 0;
  PhaseTimes phases{};
  // See `DeviceTiming`. They are of this many steps.
  uint64_t timed_on_device = 0;
  PhaseTimes device_phases{};
  // The device's idle time, in those of the steps that it paced.
  uint64_t paced_by_device = 0;
  PhaseTimes host_bound{};
  std::string timed_device;
  InputSize largest_input;
  // Of this many steps.
  Padding padding;
  uint64_t with_tokens = 0;
  // By site.
  SortedMap<WorkerLine> worker_lines;
  // Their times include what they enclose.
  SortedMap<OpTotal> ranges;
  // By `SampledLine::key`.
  SortedMap<SampledLine> lines;
  // By kind, and whether they evaluate.
  std::map<std::pair<StepKind, bool>, KindTotal> kinds;

  // Of the steps whose ops were all recorded.
  struct Sampled {
    uint64_t steps = 0;
    Nanos time = 0;
    SortedMap<OpTotal> ops;
    SortedMap<OpTotal> kernels;
    uint64_t deep_steps = 0;
    // Those of all, and of the deep ones, in which kernels were recorded.
    uint64_t with_kernels = 0;
    uint64_t deep_with_kernels = 0;
    uint64_t flops = 0;
    SortedMap<ModuleTotal> modules;
  } sampled;
};

}  // namespace otelprof
