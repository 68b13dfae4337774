// Observes the CPU allocator. torch's own reporting goes through the profiler's thread-local slot,
// which only torch.profiler may fill.
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/alloc_cpu.h>
#include <torch/csrc/api/include/torch/version.h>

#include "probe.h"

namespace probe {
namespace {

constexpr OtelprofDevice kCpu{"cpu", -1};
// From the oldest to the newest release whose default allocator was seen to match `allocate_as_torch_does`.
constexpr bool kKnowsDefaultAllocator =
    TORCH_VERSION_MAJOR == 2 && TORCH_VERSION_MINOR >= 9 && TORCH_VERSION_MINOR <= 14;

// Storages keep a pointer to their allocator, so this one lives, and works, for good.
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
    if (what != kOtelprofObserveNothing && current == inner_) {
      c10::SetCPUAllocator(this);
    } else if (what == kOtelprofObserveNothing && current == this) {
      c10::SetCPUAllocator(inner_);
    }
  }

  c10::DataPtr allocate(size_t bytes) override {
    try {
      if (replaces_inner_ && !counts_allocations.load(std::memory_order_relaxed)) [[likely]] {
        return allocate_as_torch_does(bytes);
      }
      return allocate_from_inner(bytes);
    } catch (const std::exception&) {
      core.out_of_memory(bytes, kCpu);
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
  // A second virtual call for each block would cost a launch-bound step 0.4 %.
  [[nodiscard]] c10::DataPtr allocate_as_torch_does(size_t bytes) const {
    try {
      void* block = c10::alloc_cpu(bytes);
      reporter_.New(block, bytes);
      return {block, block, inner_free_, c10::Device(c10::DeviceType::CPU)};
    } catch (const c10::Error&) {
      reporter_.OutOfMemory(bytes);
      throw;
    }
  }

  [[gnu::noinline]] c10::DataPtr allocate_from_inner(size_t bytes) {
    c10::DataPtr block = inner_->allocate(bytes);
    if (counts_allocations.load(std::memory_order_relaxed) && bytes != 0 && inner_free_ != nullptr &&
        block.compare_exchange_deleter(inner_free_, free)) {
      core.allocated(reinterpret_cast<uintptr_t>(block.get()), bytes, kCpu);
    }
    return block;
  }

  // Reported first: once the block is free, another thread may be given its address.
  static void free(void* block) {
    core.freed(reinterpret_cast<uintptr_t>(block));
    instance().inner_free_(block);
  }

  c10::Allocator* inner_ = c10::GetCPUAllocator();
  c10::DeleterFnPtr inner_free_ = inner_->raw_deleter();
  bool replaces_inner_ = kKnowsDefaultAllocator && inner_ == c10::GetDefaultCPUAllocator();
  c10::ProfiledCPUMemoryReporter& reporter_ = c10::profiledCPUMemoryReporter();
};

}  // namespace

void watch_allocator(OtelprofObserve what) { WatchedAllocator::instance().watch(what); }

}  // namespace probe
