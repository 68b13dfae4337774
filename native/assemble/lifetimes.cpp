#include "assemble/lifetimes.h"

#include <algorithm>
#include <cstring>
#include <utility>

namespace otelprof {
namespace {

Category category_now(const Step& step) {
  const bool in_forward = step.passes.in_forward || step.passes.open_call || step.phases.inside(Phase::Data);
  const bool is_later = step.phases.inside(Phase::Backward) || step.phases.inside(Phase::Optimizer) ||
                        (step.phases.saw_backward() && !in_forward);
  return is_later ? Category::Temporary : Category::Activations;
}

// What an op makes from parameters alone does not grow with the batch.
bool scales_at(const Step& step, NodeIndex node) {
  for (; step.tree.nodes[node].kind == Kind::Op; node = step.tree.nodes[node].parent) {
    if (const auto* facts = step.tree.find_detail<OpFacts>(node); facts != nullptr && facts->scales) {
      return facts->scales.value_or(true);
    }
  }
  return true;
}

// From its first element to its last.
uint64_t extent_of(const Tensor& tensor) {
  uint64_t last = 0;
  for (size_t at = 0; at < std::min(tensor.sizes.size(), tensor.strides.size()); ++at) {
    if (tensor.sizes[at] <= 0) {
      return 0;
    }
    last += static_cast<uint64_t>(tensor.sizes[at] - 1) * static_cast<uint64_t>(tensor.strides[at]);
  }
  return (last + 1) * tensor.element_size;
}

// What is left of an earlier step belongs to no part of this one.
Lifetime as_of(Lifetime block, Nanos start) {
  if (block.from < start && block.category >= Category::Activations) {
    block.category = Category::Unknown;
  }
  block.scales = block.scales && block.category >= Category::Activations;
  return block;
}

}  // namespace

Lifetimes::Live* Lifetimes::insert(uint64_t address) {
  if (live_.size() >= kMaxBlocks) {
    has_lost_ = true;
    return nullptr;
  }
  return &live_[address];
}

void Lifetimes::end(std::unordered_map<uint64_t, Live>::iterator block, Step* step, Nanos time) {
  if (step == nullptr || step->is_deep()) {
    has_lost_ = has_lost_ || (step != nullptr && ended_.size() >= kMaxBlocks);
    if (ended_.size() < kMaxBlocks) {
      block->second.until = std::min(block->second.until, time);
      ended_.push_back(std::move(static_cast<Lifetime&>(block->second)));
    }
  }
  live_.erase(block);
}

void Lifetimes::allocated(const Ranges::Place& place, const Allocation& allocation, Lifetime block) {
  Step& step = *place.step;
  if (const auto stale = live_.find(allocation.address); stale != live_.end()) {
    end(stale, &step, block.from);
  }
  // A recorded profile gives the allocator's count with each block.
  if (allocation.total >= allocation.bytes && !step.memory.counted.contains(block.device.index)) {
    step.memory.counted[block.device.index] = {
        {.device = block.device, .allocated = allocation.total - allocation.bytes}, block.from};
  }
  block.category = category_now(step);
  block.scales = !step.phases.inside(Phase::Optimizer) && scales_at(step, place.node);
  has_devices_ = has_devices_ || block.device.index >= 0;
  if (Live* live = insert(allocation.address)) {
    *live = {std::move(block), true};
  }
}

void Lifetimes::freed(Step* step, const Free& free, Nanos time) {
  if (const auto block = live_.find(free.address); block != live_.end()) {
    end(block, step, time);
  } else if (free.device.type != nullptr && step != nullptr && step->is_deep() &&
             ended_.size() < kMaxBlocks) {
    ended_.push_back({.bytes = free.bytes, .device = free.device, .until = time});
  }
}

bool Lifetimes::take(const Tensor& tensor, Nanos time, bool is_new) {
  const auto known = live_.find(tensor.storage);
  // The host's allocator has no count of its own.
  const bool is_unseen = known == live_.end();
  Live* block = !is_unseen || device_name(tensor.device) == "cpu" ? insert(tensor.storage) : nullptr;
  if (block == nullptr) {
    return true;
  }
  if (is_unseen) {
    block->device = tensor.device;
    // Memory that torch did not allocate, such as NumPy's, is known to live only while ops take it.
    block->from = is_new ? time : INT64_MIN;
    block->until = is_new ? time : INT64_MAX;
  }
  if (!block->is_watched && !block->is_listed) {
    block->bytes = std::max(block->bytes, extent_of(tensor));
    block->until = std::max(block->until, time + 1);
  }
  if (block->shape.empty() && 2 * extent_of(tensor) > block->bytes) {
    block->shape = describe({tensor}, SIZE_MAX).shapes.front() + " " + tensor.dtype;
  }
  return block->category >= Category::Activations && (block->scales || !block->is_watched);
}

std::optional<bool> Lifetimes::taken(const std::vector<Input>& inputs, Nanos time, bool is_new) {
  std::optional<bool> scales;
  for (const Input& input : inputs) {
    if (const auto* tensor = std::get_if<Tensor>(&input);
        tensor != nullptr && tensor->storage != 0 && !tensor->sizes.empty()) {
      scales = take(*tensor, time, is_new) || scales.value_or(false);
    }
  }
  return scales;
}

void Lifetimes::listed(std::string_view storages, Nanos time, bool is_first) {
  // The host's frees of older blocks are not seen. A gradient that is no longer listed has gone by now.
  for (auto& [address, block] : live_) {
    if (is_first && block.is_listed && !block.is_watched && block.category == Category::Gradients) {
      block.until = std::min(block.until, time);
    }
  }
  for (; storages.size() >= sizeof(Storage); storages.remove_prefix(sizeof(Storage))) {
    Storage storage;
    std::memcpy(&storage, storages.data(), sizeof storage);
    if (Live* block = insert(storage.address)) {
      block->is_listed = true;
      block->category = storage.category;
      block->until = INT64_MAX;
      if (!block->is_watched) {
        block->bytes = storage.bytes;
        block->device = {storage.device < 0 ? "cpu" : "cuda", storage.device};
      }
    }
  }
}

void Lifetimes::begin(Step& step) const {
  for (const auto& [device, reading] : counts_) {
    step.memory.counted[device] = {reading, step.root().start};
  }
}

void Lifetimes::finish(Step& step) {
  const Nanos start = step.root().start;
  std::vector<Lifetime> blocks;
  for (const Lifetime& block : ended_) {
    if (block.until >= start) {
      blocks.push_back(as_of(block, start));
    }
  }
  for (const auto& [address, block] : live_) {
    blocks.push_back(as_of(block, start));
  }
  for (const auto& [device, count] : step.memory.counted) {
    const auto& [reading, time] = count;
    uint64_t known = 0;
    for (const Lifetime& block : blocks) {
      known += block.device.index == device && block.from < time && block.until >= time ? block.bytes : 0;
    }
    blocks.push_back(
        {.bytes = reading.allocated - std::min(known, reading.allocated), .device = reading.device});
  }
  if (std::exchange(has_lost_, false)) {
    losses_.add("allocations", "table_full");
  } else if (!step.recording.has_gaps) {
    step.memory.peaks = peaks_of(blocks, start, step.root().end);
  }
  const std::vector<InferredPhase> timeline = step.phases.timeline();
  for (Peak& peak : step.memory.peaks) {
    const auto part = std::ranges::upper_bound(timeline, start + peak.top.offset, {}, &InferredPhase::end);
    peak.phase =
        kPhaseLabels[index(part != timeline.end() ? std::min(part->phase, Phase::Other) : Phase::Other)];
    peak.number = step.begin.number;
    peak.input_shape = step.evidence.input.elements != 0 ? step.evidence.input.shape() : "";
  }
  ended_.clear();
  std::erase_if(live_, [](const auto& each) { return !each.second.is_watched; });
}

void Lifetimes::forget_devices() {
  ended_.clear();
  if (std::exchange(has_devices_, false)) {
    std::erase_if(live_, [](const auto& each) { return each.second.device.index >= 0; });
  }
}

}  // namespace otelprof
