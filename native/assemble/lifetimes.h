#pragma once

#include <map>
#include <unordered_map>

#include "assemble/ranges.h"

namespace otelprof {

// Finds out how long each block lives in a deep step, and from that the step's peaks. A block that was
// allocated earlier is known from an earlier deep step, from the model and its optimizers, from an op that
// takes it, or from its free. On a device, the allocator's own count gives the rest.
class Lifetimes {
 public:
  static constexpr size_t kMaxBlocks = 131'072;

  explicit Lifetimes(Losses& losses) : losses_(losses) {}

  // `block` has the size, the device, the time and what allocated it.
  void allocated(const Ranges::Place& place, const Allocation& allocation, Lifetime block);
  void freed(Step* step, const Free& free, Nanos time);
  // Says whether the op's tensors grow with the batch, if it has any.
  std::optional<bool> taken(const std::vector<Input>& inputs, Nanos time, bool is_new);
  void listed(std::string_view storages, Nanos time, bool is_first);
  // The allocator's count between two steps.
  void counted(const DeviceMemory& reading) { counts_[reading.device.index] = reading; }
  void begin(Step& step) const;
  void finish(Step& step);
  // A device's allocator reports frees only while a deep step is open.
  void forget_devices();

 private:
  struct Live : Lifetime {
    // Its allocation was seen, and so its free will be.
    bool is_watched = false;
    bool is_listed = false;
  };

  void end(std::unordered_map<uint64_t, Live>::iterator block, Step* step, Nanos time);
  Live* insert(uint64_t address);
  bool take(const Tensor& tensor, Nanos time, bool is_new);

  Losses& losses_;
  // By address.
  std::unordered_map<uint64_t, Live> live_;
  // Those that have ended while some deep step was open.
  std::vector<Lifetime> ended_;
  bool has_lost_ = false;
  bool has_devices_ = false;
  std::map<int32_t, DeviceMemory> counts_;
};

}  // namespace otelprof
