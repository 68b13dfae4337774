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

void CallsInARow::add(const ModelCall& call) {
  if (last && last->with_grad == call.with_grad && last->training == call.training) {
    repeat_last(1);
  } else {
    earlier.clear();
  }
  last = call;
}

void CallsInARow::repeat_last(int64_t times) {
  constexpr size_t kMaxModules = 16;
  if (last && times > 0 && (earlier.size() < kMaxModules || earlier.contains(last->module))) {
    InputSize& inputs = earlier[last->module];
    inputs.add(*last);
    inputs.repeat_last(times - 1);
  }
}

InputSize CallsInARow::like_last() const {
  const auto found = last ? earlier.find(last->module) : earlier.end();
  return found != earlier.end() ? found->second : InputSize{};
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
  for (const auto& [place, bytes] : tail.kept) {
    kept[place].all += bytes.all;
    kept[place].with_graph += bytes.with_graph;
  }
  if (sums_graphs_at.empty()) {
    sums_graphs_at = tail.sums_graphs_at;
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
