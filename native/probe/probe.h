// The probe is the only code that includes torch's headers. It is compiled against the user's torch
// on first use. No exception may leave a callback.
#pragma once

#include <ATen/record_function.h>

#include <atomic>

#include "api.h"

namespace probe {

extern OtelprofCore core;
inline std::atomic<bool> counts_allocations = false;

inline uint64_t token_of(const at::RecordFunction& range) { return reinterpret_cast<uintptr_t>(&range); }

std::unique_ptr<at::ObserverContext> describe(const at::RecordFunction& range);
void watch_allocator(OtelprofObserve what);

bool read_device_memory(int device, OtelprofDeviceMemory* memory);
OtelprofStream current_stream(int device);
void watch_device_allocator(bool each_allocation);

}  // namespace probe
