// All that the core and the probe know of each other. They are built at different times, perhaps by
// different compilers, so only C types cross. Any change here needs a new version.
#pragma once

#include <cstdint>

extern "C" {

inline constexpr uint32_t kOtelprofApiVersion = 11;

// Text in these structs is static, since the probe is never unloaded.
struct OtelprofDevice {
  const char* type;
  // -1 where the type has one device.
  int32_t index;
};

// An op's arguments are a run of these. A list is followed by its elements. A tensor is followed by an
// `OtelprofTensor`, then its sizes, then its strides.
struct OtelprofInput {
  enum Tag : uint32_t { kOther, kTensor, kTensorList, kScalarList, kInteger, kReal, kBoolean };
  Tag tag;
  // The dimensions or elements that follow.
  uint32_t count;
  // A scalar's bits, or the whole length of a list that may have been cut.
  int64_t value;
};

struct OtelprofTensor {
  // The address of its storage's data, or 0.
  uint64_t storage;
  const char* dtype;
  const char* layout;
  OtelprofDevice device;
  uint32_t element_size;
  // Asking some tensors for their sizes runs Python, or specialises a symbolic shape.
  bool has_sizes;
  bool requires_grad;
};

struct OtelprofOp {
  uint64_t token;
  // Autograd's number for the node that the op makes or is, or -1.
  int64_t sequence;
  // torch's own numbers for threads. The second is 0 except in backward nodes.
  uint64_t thread;
  uint64_t forward_thread;
  const char* scope;
};

struct OtelprofCollective {
  int64_t elements;
  int64_t element_size;
  int64_t group_size;
  const char* dtype;
};

// A process group's backend for one type of device. Its text lives only for the call.
struct OtelprofGroup {
  const char* name;
  const char* description;
  // Their global ranks, or null.
  const uint64_t* members;
  uint32_t size;
  // Its collectives go on after the host has launched them.
  bool is_on_device;
};

inline constexpr int32_t kOtelprofNewGroup = -1;
inline constexpr int32_t kOtelprofNoGroup = -2;

// `end_work` is called only for work that is watched.
enum OtelprofLaunched : uint8_t { kOtelprofDone, kOtelprofFailed, kOtelprofWatched, kOtelprofUnwatched };

struct OtelprofLaunch {
  int32_t group;
  // Of a send or a receive, within the group. Otherwise -1.
  int32_t peer;
  const char* kind;
  const char* dtype;
  int64_t bytes;
  // Of its first tensor.
  const int64_t* sizes;
  uint32_t dimensions;
};

struct OtelprofDeviceMemory {
  uint64_t allocated;
  uint64_t reserved;
  uint64_t peak;
  uint64_t retries;
};

struct OtelprofStream {
  // As the driver knows it.
  void* handle;
  bool is_known;
  // torch never destroys its own streams.
  bool is_torchs;
};

// Called from torch's threads, without the GIL. `name` lives only for the call.
struct OtelprofCore {
  uint32_t version;
  void (*begin_op)(uint64_t token, const char* name, bool async);
  void (*end_op)(uint64_t token);
  void (*begin_user_range)(uint64_t token, const char* name, bool async);
  void (*end_user_range)(uint64_t token, const char* name);

  // These follow the begin of the range that they describe.
  void (*describe)(const OtelprofOp* op, const char* inputs, uint32_t bytes);
  void (*describe_collective)(const OtelprofCollective* collective, const char* group);

  void (*allocated)(uint64_t address, uint64_t bytes, OtelprofDevice device);
  // The last two are empty unless the allocator says.
  void (*freed)(uint64_t address, uint64_t bytes, OtelprofDevice device);
  // See `OutOfMemory`.
  void (*out_of_memory)(uint64_t bytes, OtelprofDevice device, OtelprofDeviceMemory held, uint64_t free,
                        uint64_t capacity);

  // Both give the group's index, or one of the two constants above. `add_group` may throw.
  int32_t (*find_group)(const OtelprofGroup* group);
  int32_t (*add_group)(const OtelprofGroup* group);
  // Gives a ticket for the other two, which also take 0.
  uint64_t (*begin_launch)(const OtelprofLaunch* launch);
  void (*end_launch)(uint64_t ticket, OtelprofLaunched outcome);
  // On any thread, and perhaps before `end_launch`.
  void (*end_work)(uint64_t ticket, bool has_failed);
};

enum OtelprofObserve : uint8_t {
  kOtelprofObserveNothing,
  kOtelprofObserveUserRanges,
  kOtelprofObserveOps,
  kOtelprofObserveOpsInDepth,
};

struct OtelprofProbe {
  // False in a forked child if another thread held torch's lock on its callbacks during the fork. Call this
  // before `observe`.
  bool (*may_observe)();
  // Safe from any thread.
  void (*observe)(OtelprofObserve what);
  // Runs ops that do nothing, for timing the callbacks that `observe` has switched on.
  void (*calibrate)(int ops);

  // The calling thread's dispatcher state, and what another thread can tell from it.
  const void* (*dispatch_state)();
  bool (*is_inside_op)(const void* dispatch_state);

  // Only once torch has initialised CUDA.
  bool (*read_device_memory)(int device, OtelprofDeviceMemory* memory);
  // The calling thread's.
  OtelprofStream (*current_stream)(int device);
  // Reports failed allocations from now on and, with `each_allocation`, all others in deep steps.
  void (*watch_device_allocator)(bool each_allocation);

  // These two may be null. The first says whether collectives are reported from now on.
  bool (*watch_collectives)();
  // Gives NCCL's unfinished collectives, if torch has that backend. It may block for good.
  void (*read_flight_recorder)(void (*take)(void* context, const char* json), void* context);
};

// Null if the versions differ.
const OtelprofProbe* otelprof_attach(const OtelprofCore* core);
}
