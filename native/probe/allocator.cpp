// Observes the CPU allocator by wrapping it. torch's own reporting goes through the profiler's thread-local
// slot, which only torch.profiler may fill.
#include <c10/core/CPUAllocator.h>

#include "probe.h"

namespace probe {
namespace {

constexpr OtelprofDevice kCpu{"cpu", -1};

// Storages keep a pointer to their allocator, so this one is never destroyed.
class WatchedAllocator final : public c10::Allocator {
 public:
  static WatchedAllocator& instance() {
    static auto& allocator = *new WatchedAllocator;
    return allocator;
  }

  void watch(OtelprofObserve what) {
    counts_allocations.store(what == kOtelprofObserveOpsInDepth, std::memory_order_relaxed);
    // An allocator that someone else has installed since is left alone.
    c10::Allocator* current = c10::GetCPUAllocator();
    if (what != kOtelprofObserveNothing && current == inner_ && inner_ != nullptr) {
      c10::SetCPUAllocator(this);
    } else if (what == kOtelprofObserveNothing && current == this) {
      c10::SetCPUAllocator(inner_);
    }
  }

  c10::DataPtr allocate(size_t bytes) override {
    try {
      c10::DataPtr block = inner_->allocate(bytes);
      if (counts_allocations.load(std::memory_order_relaxed) && bytes != 0 && inner_free_ != nullptr &&
          block.compare_exchange_deleter(inner_free_, free)) {
        core.allocated(reinterpret_cast<uintptr_t>(block.get()), bytes, kCpu);
      }
      return block;
    } catch (const std::exception&) {
      core.out_of_memory(bytes, kCpu, {}, 0, 0);
      throw;
    }
  }

  [[nodiscard]] c10::DeleterFnPtr raw_deleter() const override {
    return inner_free_ != nullptr ? free : nullptr;
  }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    inner_->copy_data(to, from, bytes);
  }

 private:
  // Reported first: once the block is free, another thread may be given its address.
  static void free(void* block) {
    core.freed(reinterpret_cast<uintptr_t>(block), 0, {});
    instance().inner_free_(block);
  }

  c10::Allocator* inner_ = c10::GetCPUAllocator();
  c10::DeleterFnPtr inner_free_ = inner_ != nullptr ? inner_->raw_deleter() : nullptr;
};

}  // namespace

void watch_allocator(OtelprofObserve what) { WatchedAllocator::instance().watch(what); }

}  // namespace probe
