#include "assemble/memory.h"

#include <algorithm>
#include <utility>

#include "model/inputs.h"
#include "model/stacks.h"

namespace otelprof {
namespace {

constexpr size_t kMaxIdsPerNode = 16;

// The op that the user called, and not the `aten::empty` deep inside it.
void name_allocating_op(const Step& step, NodeIndex node, std::string& op, std::string& module) {
  for (NodeIndex above = node; step.tree.nodes[above].kind == Kind::Op;
       above = step.tree.nodes[above].parent) {
    if (const std::string& name = step.tree.nodes[above].name->text;
        !name.starts_with(kAutogradEnginePrefix)) {
      op = name;
    }
  }
  if (const NodeIndex around = step.tree.module_of(node); around != kRoot) {
    module = path_of(step.tree.nodes[around]);
  }
}

// What a backward node allocates is charged to the line of its forward op, as its time is.
std::shared_ptr<const Callers> charged_callers(const Tree& tree, NodeIndex node,
                                               std::shared_ptr<const Callers> running) {
  for (; node != kRoot && tree.nodes[node].kind != Kind::Module; node = tree.nodes[node].parent) {
    if (const auto* facts = tree.find_detail<OpFacts>(node); facts != nullptr && facts->forward != kRoot) {
      return tree.find_detail<OpFacts>(facts->forward)->callers;
    }
  }
  return running;
}

// Resizing moves a tensor to a new block, and it is still the same tensor.
TensorId id_being_resized(const Step& step, NodeIndex node) {
  const auto* facts = step.tree.find_detail<OpFacts>(node);
  if (facts == nullptr || step.tree.nodes[node].name->text != "aten::resize_") {
    return 0;
  }
  const std::vector<Input> inputs = decode_inputs(facts->inputs);
  const Tensor* tensor = inputs.empty() ? nullptr : std::get_if<Tensor>(inputs.data());
  return tensor != nullptr ? tensor->storage : 0;
}

// The phase clock decides on a forward pass or an evaluation only after it, which is too late for a failure.
Phase phase_now(const Step& step) {
  const Phase marked = step.phases.current();
  const std::optional<ModelCall>& last = step.memory.calls.last;
  if (step.phases.pause() == Phase::Eval ||
      (step.passes.switched && last && !last->training && marked != Phase::Checkpoint)) {
    return Phase::Eval;
  }
  if (const std::optional<ModelCall>& call = step.passes.open_call;
      call && (marked == Phase::Other || marked == Phase::Optimizer)) {
    return call->with_grad ? Phase::Forward : Phase::NoGrad;
  }
  return marked == Phase::Other && step.passes.in_forward ? Phase::Forward : marked;
}

const Tensor* tensor_with_grad(const Input& input) {
  const auto* tensor = std::get_if<Tensor>(&input);
  return tensor != nullptr && tensor->requires_grad ? tensor : nullptr;
}

}  // namespace

bool reserve_details(Step& step, size_t bytes, Losses& losses) {
  if (!step.is_deep()) {
    return false;
  }
  step.tree.detail_bytes += sizeof(DetailLink) + bytes;
  losses.add("details", "step_full", step.tree.detail_bytes > step.recording.detail_limit ? 1 : 0);
  return step.tree.detail_bytes <= step.recording.detail_limit;
}

MemoryUse* Memory::use_of(const Ranges::Place& place) {
  if (place.step == nullptr || !place.step->is_deep()) {
    return nullptr;
  }
  if (place.step->tree.find_detail<MemoryUse>(place.node) == nullptr &&
      reserve_details(*place.step, 0, losses_)) {
    place.step->tree.add_detail(place.node, MemoryUse{});
  }
  return place.step->tree.find_detail<MemoryUse>(place.node);
}

void Memory::add(const Ranges::Place& place, const Stamp& stamp, const Allocation& allocation,
                 const std::shared_ptr<const Callers>& callers) {
  unobserved_.erase(allocation.address);
  if (const auto stale = blocks_.find(allocation.address); stale != blocks_.end()) {
    release(stale, place.step);
  }
  if (blocks_.size() >= kMaxBlocks) {
    losses_.add("allocations", "table_full");
    return;
  }
  Block& block = blocks_[allocation.address];
  block.info = {.bytes = allocation.bytes, .device = allocation.device, .id = ++last_id_, .time = stamp.time};
  uint64_t& live = live_[allocation.device.index] += allocation.bytes;
  has_device_blocks_ = has_device_blocks_ || allocation.device.index >= 0;
  MemoryUse* use = use_of(place);
  if (use == nullptr) {
    return;
  }
  Step& step = *place.step;
  block.step = step.begin.id;
  if (const TensorId resized = id_being_resized(step, place.node); resized != 0) {
    block.info.id = resized;
  }
  name_allocating_op(step, place.node, block.info.op, block.info.module);
  lifetimes_.allocated(place, allocation,
                       {.bytes = allocation.bytes,
                        .device = allocation.device,
                        .from = stamp.time,
                        .callers = charged_callers(step.tree, place.node, callers),
                        .op = block.info.op,
                        .module = block.info.module});
  use->allocated += allocation.bytes;
  if (use->ids.size() < kMaxIdsPerNode) {
    use->ids.push_back(block.info.id);
  }
  step.memory.live += allocation.bytes;
  if (callers != nullptr && !callers->user.empty()) {
    block.callers = callers;
    kept_in(step, block).all += static_cast<int64_t>(allocation.bytes);
  }
  keep_if_large(step.memory.largest, block.info);
  // A device's peak matters more than the host's, however small it is.
  const uint64_t held = std::max(live, allocation.total);
  if (std::pair(allocation.device.index >= 0, held) >
      std::pair(step.memory.peak_device.index >= 0, step.memory.peak)) {
    step.memory.peak = held;
    step.memory.peak_device = allocation.device;
    step.memory.peak_op = block.info.op;
    step.memory.peak_module = block.info.module;
  }
}

void Memory::add(const Ranges::Place& place, const Stamp& stamp, const Free& free) {
  lifetimes_.freed(place.step, free, stamp.time);
  unobserved_.erase(free.address);
  const auto block = blocks_.find(free.address);
  const uint64_t bytes = free.bytes == 0 && block != blocks_.end() ? block->second.info.bytes : free.bytes;
  if (MemoryUse* use = bytes != 0 ? use_of(place) : nullptr) {
    use->freed += bytes;
  }
  if (block != blocks_.end()) {
    release(block, place.step);
  }
}

void Memory::release(std::unordered_map<uint64_t, Block>::iterator block, Step* step) {
  const uint64_t bytes = block->second.info.bytes;
  live_[block->second.info.device.index] -= bytes;
  if (step != nullptr && step->begin.id == block->second.step) {
    step->memory.live -= bytes;
  }
  if (step != nullptr && step->is_deep() && block->second.callers) {
    KeptBytes& kept = kept_in(*step, block->second);
    kept.all -= static_cast<int64_t>(bytes);
    kept.with_graph -= block->second.has_graph ? static_cast<int64_t>(bytes) : 0;
  }
  blocks_.erase(block);
}

void Memory::add(const Ranges::Place& place, const Stamp& stamp, const OutOfMemory& request) {
  ++failed_allocations_[device_name(request.device)];
  if (place.step == nullptr) {
    return;
  }
  FailedAllocation failed_allocation{
      .request = {.bytes = request.bytes, .device = request.device, .time = stamp.time},
      .state = request,
      .phase = phase_now(*place.step),
      .calls = place.step->memory.calls};
  name_allocating_op(*place.step, place.node, failed_allocation.request.op, failed_allocation.request.module);
  for (const auto& [address, block] : blocks_) {
    keep_if_large(failed_allocation.largest_live, block.info);
  }
  place.step->memory.failed_allocation = std::move(failed_allocation);
}

KeptBytes& Memory::kept_in(Step& step, const Block& block) {
  return step.memory.kept[{device_name(block.info.device), *block.callers}];
}

// A sum that is not in place was made by the same line, one step earlier.
bool Memory::is_from_earlier_step(const Step& step, const OpFacts& facts, const Tensor& sum,
                                  bool in_place) const {
  const auto block = blocks_.find(sum.storage);
  if (block == blocks_.end()) {
    const bool sees_allocations = sum.device.index < 0 || has_device_blocks_;
    return in_place && sum.storage != 0 && sees_allocations;
  }
  const std::shared_ptr<const Callers>& made_at = block->second.callers;
  return block->second.step != step.begin.id && (in_place || (made_at && *made_at == *facts.callers));
}

void Memory::note_graphs(const Ranges::Place& place, const OpFacts& facts, const std::vector<Input>& inputs) {
  Step& step = *place.step;
  const Node& node = step.tree.nodes[place.node];
  const std::string& op = node.name->text;
  // Autograd detaches tensors too, inside other ops.
  const bool is_outermost = step.tree.nodes[node.parent].kind != Kind::Op;
  for (const Input& input : inputs) {
    const Tensor* tensor = tensor_with_grad(input);
    const auto found = tensor != nullptr ? blocks_.find(tensor->storage) : blocks_.end();
    if (found == blocks_.end() || !found->second.callers) {
      continue;
    }
    Block& block = found->second;
    block.was_detached = block.was_detached || (is_outermost && op == "aten::detach");
    if (std::exchange(block.has_graph, !block.was_detached) == block.was_detached) {
      const auto bytes = static_cast<int64_t>(block.info.bytes);
      kept_in(step, block).with_graph += block.has_graph ? bytes : -bytes;
    }
  }
  const bool in_place = op == "aten::add_";
  const bool records_graph = facts.op.sequence >= 0;
  if ((in_place || op == "aten::add") && is_outermost && records_graph && facts.callers &&
      inputs.size() >= 2) {
    const Tensor* sum = tensor_with_grad(inputs[0]);
    if (sum != nullptr && tensor_with_grad(inputs[1]) != nullptr &&
        is_from_earlier_step(step, facts, *sum, in_place)) {
      step.memory.sums_graphs_at = facts.callers->user;
    }
  }
}

TensorId Memory::identify(Step& step, uint64_t address, bool is_new) {
  TensorId id = 0;
  if (const auto block = blocks_.find(address); block != blocks_.end()) {
    id = block->second.info.id;
  } else if (address != 0) {
    if (unobserved_.size() >= kMaxBlocks) {
      losses_.add("allocations", "table_full", unobserved_.size());
      forget_unobserved();
    }
    TensorId& known = unobserved_[address];
    id = known = known == 0 || is_new ? ++last_id_ : known;
  }
  if (id != 0) {
    step.memory.tensors.insert(id);
  }
  return id;
}

void Memory::forget_unobserved() {
  lifetimes_.forget_devices();
  if (!unobserved_.empty()) {
    unobserved_.clear();
  }
  // A device's allocator reports frees only while it reports allocations.
  if (std::exchange(has_device_blocks_, false)) {
    std::erase_if(blocks_, [this](const auto& entry) {
      const MemoryBlock& block = entry.second.info;
      live_[block.device.index] -= block.device.index >= 0 ? block.bytes : 0;
      return block.device.index >= 0;
    });
  }
}

}  // namespace otelprof
