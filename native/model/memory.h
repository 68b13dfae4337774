#pragma once

#include <map>
#include <optional>
#include <string>
#include <unordered_set>
#include <vector>

#include "model/evidence.h"
#include "model/peak.h"

namespace otelprof {

// A block of memory, or a request for one, and what asked for it.
struct MemoryBlock {
  uint64_t bytes = 0;
  OtelprofDevice device{};
  TensorId id = 0;
  Nanos time = 0;
  std::string op;
  std::string module;
};

// A step's latest calls of its models that are in one mode, with no backward pass between them.
struct CallsInARow {
  void add(const ModelCall& call);
  void repeat_last(int64_t times);

  // The calls of the last one's model that came before it.
  [[nodiscard]] InputSize like_last() const;

  // By module, for the first few.
  std::map<uint64_t, InputSize> earlier;
  std::optional<ModelCall> last;
};

// The bytes that a step allocated at one line, less those from that line which it freed.
struct KeptBytes {
  int64_t all = 0;
  // Of tensors that require gradients and have not been detached.
  int64_t with_graph = 0;
};

struct FailedAllocation {
  MemoryBlock request;
  OutOfMemory state;
  Phase phase = Phase::Other;
  std::vector<MemoryBlock> largest_live;
  CallsInARow calls;
};

struct MemorySummary {
  // Recorded profiles do not have it.
  std::optional<Footprint> footprint;
  uint64_t activations = 0;
  uint64_t peak = 0;
  OtelprofDevice peak_device{"cpu", -1};
  std::string peak_op;
  std::string peak_module;
};

struct StepMemory : MemorySummary {
  [[nodiscard]] bool was_measured() const { return footprint || peak != 0; }
  // Keeps the larger of each figure.
  void add(const Footprint& measured);
  void append(const StepMemory& tail);

  // Of the step's own allocations.
  uint64_t live = 0;
  std::vector<MemoryBlock> largest;
  // By the device's name and the allocating lines.
  std::map<std::pair<std::string, Callers>, KeptBytes> kept;
  // A line that adds a tensor with a graph to a sum from an earlier step, as `total += loss` does.
  Site sums_graphs_at;
  CallsInARow calls;
  // The ids that some op took as a tensor.
  std::unordered_set<TensorId> tensors;
  std::optional<FailedAllocation> failed_allocation;
  // By device, the allocator's count as the step began, and its time.
  std::map<int32_t, std::pair<DeviceMemory, Nanos>> counted;
  // Of a deep step. One that ran out of memory without being deep has those of an earlier one.
  std::vector<Peak> peaks;
};

// Keeps the ten largest blocks, largest first.
void keep_if_large(std::vector<MemoryBlock>& largest, const MemoryBlock& block);
std::string describe(const FailedAllocation& failed_allocation);

}  // namespace otelprof
