#pragma once

#include <map>
#include <optional>
#include <string>
#include <unordered_set>
#include <vector>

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

struct FailedAllocation {
  MemoryBlock request;
  OutOfMemory state;
  Phase phase = Phase::Other;
  std::vector<MemoryBlock> largest_live;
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
  // By allocating line, the bytes that the step allocated less those that it freed.
  std::map<Site, int64_t> kept;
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
