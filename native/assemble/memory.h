#pragma once

#include <map>
#include <string>
#include <unordered_map>

#include "assemble/lifetimes.h"
#include "model/inputs.h"

namespace otelprof {

// Follows blocks of memory across steps. A tensor's id is that of its storage's block, so views and
// in-place ops keep it, and a block at an old address gets a new one.
class Memory {
 public:
  static constexpr size_t kMaxBlocks = 65'536;

  explicit Memory(Losses& losses) : losses_(losses), lifetimes_(losses) {}

  Lifetimes& lifetimes() { return lifetimes_; }

  void add(const Ranges::Place& place, const Stamp& stamp, const Allocation& allocation,
           const std::shared_ptr<const Callers>& callers);
  void add(const Ranges::Place& place, const Stamp& stamp, const Free& free);
  void add(const Ranges::Place& place, const Stamp& stamp, const OutOfMemory& request);

  // Notes which blocks belong to an autograd graph. `facts` describe the op at this place.
  void note_graphs(const Ranges::Place& place, const OpFacts& facts, const std::vector<Input>& inputs);

  // The id of a storage that an op took. `is_new` gives it a new id even if its address is known.
  TensorId identify(Step& step, uint64_t address, bool is_new);
  // Forgets the blocks whose free would not be reported, once no deep step is open.
  void forget_unobserved();

  // By device.
  [[nodiscard]] const std::map<std::string, uint64_t>& failed_allocations() const {
    return failed_allocations_;
  }

 private:
  struct Block {
    MemoryBlock info;
    StepId step = 0;
    // Null unless a line of the user's allocated the block.
    std::shared_ptr<const Callers> callers;
    bool has_graph = false;
    bool was_detached = false;
  };

  static KeptBytes& kept_in(Step& step, const Block& block);
  [[nodiscard]] bool is_from_earlier_step(const Step& step, const OpFacts& facts, const Tensor& sum,
                                          bool in_place) const;
  MemoryUse* use_of(const Ranges::Place& place);
  void release(std::unordered_map<uint64_t, Block>::iterator block, Step* step);

  Losses& losses_;
  Lifetimes lifetimes_;
  std::unordered_map<uint64_t, Block> blocks_;
  std::unordered_map<uint64_t, TensorId> unobserved_;
  bool has_device_blocks_ = false;
  // By the device's index.
  std::map<int32_t, uint64_t> live_;
  TensorId last_id_ = 0;
  std::map<std::string, uint64_t> failed_allocations_;
};

// Whether a step is deep and may hold one more detail with this much text.
bool reserve_details(Step& step, size_t bytes, Losses& losses);

}  // namespace otelprof
