// torch's side of a CUDA device. The core calls in only once torch has initialised CUDA. OTELPROF_CUDA is set
// where torch's CUDA headers can be compiled.
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#ifdef OTELPROF_CUDA
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAStream.h>
#endif

#include "probe.h"

namespace probe {

bool read_device_memory(int device, OtelprofDeviceMemory* memory) {
  try {
    c10::DeviceAllocator* allocator = c10::getDeviceAllocator(c10::kCUDA);
    if (allocator == nullptr) {
      return false;
    }
    const auto stats = allocator->getDeviceStats(static_cast<c10::DeviceIndex>(device));
    // The first of each is the sum over all pools.
    *memory = {.allocated = static_cast<uint64_t>(stats.allocated_bytes[0].current),
               .reserved = static_cast<uint64_t>(stats.reserved_bytes[0].current),
               .peak = static_cast<uint64_t>(stats.allocated_bytes[0].peak),
               .retries = static_cast<uint64_t>(stats.num_alloc_retries)};
    return true;
  } catch (const std::exception&) {
    return false;
  }
}

OtelprofStream current_stream(int device) {
  try {
    const c10::impl::DeviceGuardImplInterface* guard = c10::impl::getDeviceGuardImpl(c10::kCUDA);
    if (guard == nullptr) {
      return {};
    }
    const c10::Stream stream =
        guard->getStream(c10::Device(c10::kCUDA, static_cast<c10::DeviceIndex>(device)));
    // The id of the default stream is 0, that of another of torch's is odd, and any other is its address.
    const bool is_torchs = stream.id() == 0 || stream.id() % 2 != 0;
#ifdef OTELPROF_CUDA
    return {c10::cuda::CUDAStream(stream).stream(), true, is_torchs};
#else
    return {nullptr, stream.id() == 0, is_torchs};
#endif
  } catch (const std::exception&) {
    return {};
  }
}

#ifdef OTELPROF_CUDA

// Neither hook can be detached. The tracker runs for every allocation, under the allocator's lock.
void watch_device_allocator(bool each_allocation) {
  namespace allocator = c10::cuda::CUDACachingAllocator;
  static std::atomic<bool> sees_failures = false;
  static std::atomic<bool> sees_allocations = false;
  if (allocator::get() == nullptr) {
    return;
  }
  try {
    if (!sees_failures.exchange(true)) {
      allocator::attachOutOfMemoryObserver([](int64_t device, size_t bytes, size_t capacity, size_t free) {
        OtelprofDeviceMemory held{};
        read_device_memory(static_cast<int>(device), &held);
        core.out_of_memory(bytes, {"cuda", static_cast<int32_t>(device)}, held, free, capacity);
      });
    }
    if (each_allocation && !sees_allocations.exchange(true)) {
      allocator::attachAllocatorTraceTracker([](const auto& entry) {
        if (!counts_allocations.load(std::memory_order_relaxed)) {
          return;
        }
        // The entry has the size that was asked for, and the allocator rounds that up.
        constexpr uint64_t kUnit = 512;
        const uint64_t bytes = (entry.size_ + kUnit - 1) / kUnit * kUnit;
        if (entry.action_ == entry.ALLOC) {
          core.allocated(entry.addr_, bytes, {"cuda", entry.device_});
        } else if (entry.action_ == entry.FREE_REQUESTED) {
          core.freed(entry.addr_, bytes, {"cuda", entry.device_});
        }
      });
    }
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
    // The cudaMallocAsync backend has neither.
  }
}

#else

void watch_device_allocator(bool /*each_allocation*/) {}

#endif

}  // namespace probe
