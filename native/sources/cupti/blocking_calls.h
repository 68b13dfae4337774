// Times the calls in which torch waits for a device, as in `loss.item()`, and those in which its allocator
// asks the driver. Nothing else shows them without CUPTI.
//
// As memray does for malloc, it points the entries in the linkage tables of torch's own libraries at
// functions that pass each call on. That adds no call of CUDA, and lasts for as long as the process.
#pragma once

namespace otelprof::cupti {

// Each call is then emitted as a `DeviceWait` while `is_wanted` says so. False if torch's libraries have no
// such entries.
bool watch_blocking_calls(bool (*is_wanted)());

}  // namespace otelprof::cupti
