// All that the core and the probe know of each other. They are built at different times, perhaps by
// different compilers, so only C types cross. Any change here needs a new version.
#pragma once

#include <cstdint>

extern "C" {

inline constexpr uint32_t kOtelprofApiVersion = 1;

// Called from torch's threads, without the GIL. `name` lives only for the call.
struct OtelprofCore {
  uint32_t version;
  void (*begin_op)(uint64_t token, const char* name, bool async);
  void (*end_op)(uint64_t token);
  void (*begin_user_range)(uint64_t token, const char* name, bool async);
  void (*end_user_range)(uint64_t token, const char* name);
};

enum OtelprofObserve : uint8_t {
  kOtelprofObserveNothing,
  kOtelprofObserveUserRanges,
  kOtelprofObserveOps,
  kOtelprofObserveOpsInDepth,
};

struct OtelprofProbe {
  // Safe from any thread.
  void (*observe)(OtelprofObserve what);
  // Passes empty ops through the probe's callbacks alone, for timing them.
  void (*rehearse)(int ops);
  // Advances whenever autograd adds a node to a graph on the calling thread.
  uint64_t (*autograd_sequence)();
  // The calling thread's dispatcher state, and what another thread can tell from it.
  const void* (*dispatch_state)();
  bool (*is_inside_op)(const void* dispatch_state);
};

// Null if the versions differ.
const OtelprofProbe* otelprof_attach(const OtelprofCore* core);
}
