// Compiles only if our declarations agree with NVIDIA's headers.
#include <cupti.h>

#include <type_traits>

#include "sources/cupti/abi.h"

using namespace otelprof::cupti;

#define SAME(Ours, ours, Theirs, theirs)                            \
  static_assert(offsetof(Ours, ours) == offsetof(Theirs, theirs) && \
                sizeof(std::declval<Ours>().ours) == sizeof(std::declval<Theirs>().theirs))
#define EQUAL(ours, theirs) static_assert(static_cast<uint32_t>(ours) == static_cast<uint32_t>(theirs))

template <class Kernel>
constexpr bool kernel_agrees() {
#define FIELD(ours, theirs) SAME(KernelRecord, ours, Kernel, theirs)
  FIELD(kind, kind);
  FIELD(registers, registersPerThread);
  FIELD(start, start);
  FIELD(end, end);
  FIELD(device, deviceId);
  FIELD(stream, streamId);
  FIELD(grid[0], gridX);
  FIELD(grid[2], gridZ);
  FIELD(block[0], blockX);
  FIELD(block[2], blockZ);
  FIELD(static_shared, staticSharedMemory);
  FIELD(dynamic_shared, dynamicSharedMemory);
  FIELD(correlation, correlationId);
  FIELD(name, name);
#undef FIELD
  return true;
}

template <class Transfer>
constexpr bool transfer_agrees() {
#define FIELD(ours, theirs) SAME(TransferRecord, ours, Transfer, theirs)
  FIELD(kind, kind);
  FIELD(bytes, bytes);
  FIELD(start, start);
  FIELD(end, end);
  FIELD(device, deviceId);
  FIELD(stream, streamId);
  if constexpr (requires { &Transfer::copyKind; }) {
    FIELD(direction, copyKind);
    FIELD(source, srcKind);
    FIELD(destination, dstKind);
  }
  if constexpr (requires { &Transfer::srcDeviceId; }) {
    FIELD(peer_correlation, correlationId);
  } else {
    FIELD(correlation, correlationId);
  }
#undef FIELD
  return true;
}

// The newest of each that the release has.
static_assert(kernel_agrees<NEWEST_KERNEL>() && transfer_agrees<NEWEST_MEMCPY>() &&
              transfer_agrees<NEWEST_MEMSET>() && transfer_agrees<NEWEST_MEMCPYPTOP>());

SAME(CallRecord, function, CUpti_ActivityAPI, cbid);
SAME(CallRecord, start, CUpti_ActivityAPI, start);
SAME(CallRecord, end, CUpti_ActivityAPI, end);
SAME(CallRecord, thread, CUpti_ActivityAPI, threadId);
SAME(CallRecord, correlation, CUpti_ActivityAPI, correlationId);
SAME(CallRecord, result, CUpti_ActivityAPI, returnValue);

EQUAL(kMultipleSubscribers, CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED);
EQUAL(RecordKind::Memcpy, CUPTI_ACTIVITY_KIND_MEMCPY);
EQUAL(RecordKind::Memset, CUPTI_ACTIVITY_KIND_MEMSET);
EQUAL(RecordKind::Driver, CUPTI_ACTIVITY_KIND_DRIVER);
EQUAL(RecordKind::Runtime, CUPTI_ACTIVITY_KIND_RUNTIME);
EQUAL(RecordKind::ConcurrentKernel, CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL);
EQUAL(RecordKind::PeerMemcpy, CUPTI_ACTIVITY_KIND_MEMCPY2);
EQUAL(kDriverDomain, CUPTI_CB_DOMAIN_DRIVER_API);
EQUAL(kRuntimeDomain, CUPTI_CB_DOMAIN_RUNTIME_API);
EQUAL(kFlushForced, CUPTI_ACTIVITY_FLAG_FLUSH_FORCED);
EQUAL(kDevicePoolLimit, CUPTI_ACTIVITY_ATTR_DEVICE_BUFFER_POOL_LIMIT);
EQUAL(10, CUPTI_ACTIVITY_MEMCPY_KIND_PTOP);
EQUAL(7, CUPTI_ACTIVITY_MEMORY_KIND_MANAGED_STATIC);
EQUAL(kNotReady, CUDA_ERROR_NOT_READY);
EQUAL(kRelaxedCapture, CU_STREAM_CAPTURE_MODE_RELAXED);
static_assert(CUPTI_RUNTIME_TRACE_CBID_SIZE <= 2048 && CUPTI_DRIVER_TRACE_CBID_SIZE <= 2048);
static_assert(std::is_same_v<BufferRequested, CUpti_BuffersCallbackRequestFunc>);

// Each argument is passed alike: pointers as pointers, and numbers at one width.
template <class... Ours, class Returned, class... Theirs>
constexpr bool called_alike(Result (*)(Ours...), Returned (*)(Theirs...)) {
  return sizeof(Returned) == sizeof(Result) &&
         ((sizeof(Ours) == sizeof(Theirs) && std::is_pointer_v<Ours> == std::is_pointer_v<Theirs>) && ...);
}
#define CALLED_ALIKE(name, ...) \
  static_assert(called_alike(static_cast<Result (*)(__VA_ARGS__)>(nullptr), name));
OTELPROF_CUPTI_FUNCTIONS(CALLED_ALIKE)
OTELPROF_DRIVER_FUNCTIONS(CALLED_ALIKE)
#if CUPTI_API_VERSION >= 24
OTELPROF_NEWER_CUPTI_FUNCTIONS(CALLED_ALIKE)
#endif
