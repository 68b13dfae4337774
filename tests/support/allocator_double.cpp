// A CUDA allocator that holds nothing and reports fixed figures, for a torch with no CUDA.
#include <c10/core/CachingDeviceAllocator.h>

namespace {

int64_t retries = 0;

struct Allocator final : c10::DeviceAllocator {
  c10::DataPtr allocate(size_t) override { return {}; }
  void copy_data(void*, const void*, size_t) const override {}
  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t) override {}
  void recordStream(const c10::DataPtr&, c10::Stream) override {}
  void resetAccumulatedStats(c10::DeviceIndex) override { std::abort(); }
  void resetPeakStats(c10::DeviceIndex) override { std::abort(); }

  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex device) override {
    c10::CachingDeviceAllocator::DeviceStats stats;
    stats.allocated_bytes[0].current = int64_t{10 + device} << 30U;
    stats.allocated_bytes[0].peak = int64_t{30} << 30U;
    stats.reserved_bytes[0].current = int64_t{40} << 30U;
    stats.num_alloc_retries = device == 0 ? retries : 0;
    return stats;
  }
};

// The last argument is a priority, which must be above that of the real allocator.
const bool installed = (c10::SetAllocator(c10::kCUDA, new Allocator, 255), true);

}  // namespace

extern "C" __attribute__((visibility("default"))) void double_retry() { ++retries; }
