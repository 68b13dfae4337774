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
const char* dtype_name(c10::ScalarType type);
void watch_allocator(OtelprofObserve what);
bool watch_collectives();
void read_flight_recorder(void (*take)(void* context, const char* json), void* context);

bool read_device_memory(int device, OtelprofDeviceMemory* memory);
OtelprofStream current_stream(int device);
void watch_device_allocator(bool each_allocation);

}  // namespace probe
