#include "model/memory.h"

#include <algorithm>
#include <functional>

#include "base/units.h"
#include "model/inputs.h"

namespace otelprof {

void keep_if_large(std::vector<MemoryBlock>& largest, const MemoryBlock& block) {
  constexpr size_t kLargest = 10;
  if (largest.size() < kLargest || block.bytes > largest.back().bytes) {
    largest.insert(std::ranges::upper_bound(largest, block.bytes, std::greater(), &MemoryBlock::bytes),
                   block);
    largest.resize(std::min(largest.size(), kLargest));
  }
}

void StepMemory::add(const Footprint& measured) {
  const Footprint known = footprint.value_or(Footprint{});
  footprint = {std::max(known.parameters, measured.parameters), std::max(known.gradients, measured.gradients),
               std::max(known.optimizer_state, measured.optimizer_state),
               std::max(known.trainable, measured.trainable)};
}

void StepMemory::append(const StepMemory& tail) {
  if (tail.footprint) {
    add(*tail.footprint);
  }
  for (const auto& [site, bytes] : tail.kept) {
    kept[site] += bytes;
  }
  tensors.insert(tail.tensors.begin(), tail.tensors.end());
  for (const MemoryBlock& block : tail.largest) {
    keep_if_large(largest, block);
  }
  if (tail.peak > peak) {
    peak = tail.peak;
    peak_device = tail.peak_device;
    peak_op = tail.peak_op;
    peak_module = tail.peak_module;
  }
  keep_highest(peaks, tail.peaks);
  if (tail.failed_allocation) {
    failed_allocation = tail.failed_allocation;
  }
}

std::string describe(const FailedAllocation& failed_allocation) {
  const MemoryBlock& request = failed_allocation.request;
  return "out of memory on " + device_name(request.device) + ": " +
         (request.op.empty() ? "an op" : request.op) +
         (request.module.empty() ? "" : " in " + request.module) + " asked for " +
         format_bytes(request.bytes);
}

}  // namespace otelprof
