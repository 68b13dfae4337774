// CUPTI's own interface to the made-up device, for the production loader to find, and the tests' controls.
#include <dlfcn.h>
#include <pthread.h>

#include <algorithm>
#include <cstring>
#include <thread>
#include <tuple>

#include "device_double.h"

using namespace otelprof::cupti;
using namespace made_up;

namespace {

enum Flaw { kNoCall = 1, kNoWork = 2, kDropped = 4, kZeroTimes = 8, kByDriver = 16, kFalseEnd = 32 };
constexpr uint32_t kLaunchKernel = 211, kGraphLaunch = 311, kMalloc = 20, kDriverLaunch = 307,
                   kSynchronize = 165;

size_t size_of(RecordKind kind) {
  const size_t growth = device.version >= 130000 ? 8 : 0;
  switch (kind) {
    case RecordKind::ConcurrentKernel: return (device.version < 24 ? 208 : 216) + growth;
    case RecordKind::PeerMemcpy: return 96;
    case RecordKind::Memcpy: return 88 + growth;
    case RecordKind::Memset: return 88;
    default: return 40;
  }
}

RecordKind kind_of(const uint8_t* bytes) {
  RecordKind kind{};
  std::memcpy(&kind, bytes, sizeof kind);
  return kind;
}

template <class Fields>
void store(const Fields& fields, Record record = {}) {
  std::memcpy(record.bytes.data(), &fields, sizeof fields);
  if (device.buffers.empty() ||
      (device.buffers.back().records.size() + 1) * 256 > device.buffers.back().size) {
    Buffer buffer;
    size_t limit = 0;
    device.requested(&buffer.bytes, &buffer.size, &limit);
    if (buffer.bytes == nullptr || reinterpret_cast<uintptr_t>(buffer.bytes) % 8 != 0) {
      fail("a buffer was declined");
    }
    device.buffers.push_back(buffer);
  }
  device.buffers.back().records.push_back(record);
}

size_t fill(Buffer& buffer, int64_t time, uint64_t ticks) {
  const double rate = device.has_own_clock ? 1
                                           : static_cast<double>(ticks - device.first_ticks) /
                                                 static_cast<double>(time - device.first_time);
  std::ranges::shuffle(buffer.records, device.random);
  size_t used = 0;
  for (Record& record : buffer.records) {
    if (record.end != 0 && record.end <= time && !record.zero_times) {
      const auto stamp = [&](int64_t at) {
        return ticks - static_cast<uint64_t>(static_cast<double>(time - at) * rate);
      };
      const std::array stamps{stamp(record.start),
                              record.false_end ? ticks + (uint64_t{1} << 36U) : stamp(record.end)};
      std::memcpy(&record.bytes[16], stamps.data(), sizeof stamps);
    }
    const size_t size = size_of(kind_of(record.bytes.data()));
    std::memcpy(buffer.bytes + used, record.bytes.data(), size);
    used += size;
  }
  return used;
}

// The tightest of a few tries is one that was not preempted.
std::pair<int64_t, uint64_t> both_clocks() {
  std::tuple<int64_t, int64_t, uint64_t> best{INT64_MAX, 0, 0};
  for (int attempt = 0; attempt < 5; ++attempt) {
    const int64_t before = now();
    const uint64_t ticks = device.clock();
    best = std::min(best, {now() - before, before, ticks});
  }
  return {std::get<1>(best), std::get<2>(best)};
}

void store_call(uint32_t function, int flaws, uint64_t began = 0) {
  const RecordKind kind = (flaws & kByDriver) != 0 ? RecordKind::Driver : RecordKind::Runtime;
  if (device.kinds.contains(kind) && !device.left_out.contains({kind, function}) && (flaws & kNoCall) == 0) {
    const uint64_t start = began != 0 ? began : device.clock();
    store(CallRecord{kind, function, start, device.clock(), 0, static_cast<uint32_t>(pthread_self()),
                     device.correlation});
  }
}

template <class Function>
bool is_torchs(Function* function) {
  Dl_info library{};
  return dladdr(reinterpret_cast<void*>(function), &library) != 0 &&
         std::strstr(library.dli_fname, "libtorch") != nullptr;
}

// Once a context exists, CUPTI 13.0 records no function of a kind that is disabled, whatever its manual says.
Result set_function(RecordKind kind, uint32_t function, uint8_t on) {
  const auto lock = enter();
  refuse_during_capture();
  on != 0 ? (void)device.left_out.erase({kind, function}) : (void)device.left_out.emplace(kind, function);
  return kSuccess;
}

}  // namespace

extern "C" {

// What the simulated GPU and the tests call.

uint32_t double_call(bool is_graph, int flaws) {
  const auto lock = enter();
  for (const int64_t until = now() + setting("DOUBLE_SLOWER_NANOS"); device.was_used && now() < until;) {
  }
  ++device.correlation;
  store_call(kMalloc, kNoCall & flaws);
  ++device.correlation;
  store_call((flaws & kByDriver) != 0 ? kDriverLaunch : is_graph ? kGraphLaunch : kLaunchKernel, flaws);
  return device.correlation;
}

void double_work(int kind_number, const char* name, int64_t start, int64_t end, int gpu, int stream,
                 int flaws, uint32_t correlation) {
  const auto lock = enter();
  const auto kind = static_cast<RecordKind>(kind_number);
  const Record times{.start = start,
                     .end = end,
                     .zero_times = (flaws & kZeroTimes) != 0,
                     .false_end = (flaws & kFalseEnd) != 0};
  const auto where = [&](auto fields) {
    fields.device = gpu;
    fields.stream = stream;
    return fields;
  };
  if (!device.kinds.contains(kind) || (flaws & kNoWork) != 0) {
    return;
  }
  if ((flaws & kDropped) != 0) {
    ++device.dropped;
  } else if (kind == RecordKind::ConcurrentKernel) {
    store(where(KernelRecord{.kind = kind,
                             .registers = 32,
                             .grid = {4, 2, 1},
                             .block = {128, 1, 1},
                             .static_shared = 16,
                             .dynamic_shared = 32,
                             .correlation = correlation,
                             .name = device.names.insert(name).first->c_str()}),
          times);
  } else {
    const bool peer = kind == RecordKind::PeerMemcpy;
    store(where(TransferRecord{.kind = kind,
                               .direction = static_cast<uint8_t>(peer ? 10 : 1),
                               .source = static_cast<uint8_t>(peer ? 3 : 2),
                               .destination = 3,
                               .bytes = 4096,
                               .correlation = peer ? 0 : correlation,
                               .peer_correlation = peer ? correlation : 0}),
          times);
  }
  if (device.random() % 8 == 0) {
    store(CallRecord{static_cast<RecordKind>(77)});
  }
}

uint64_t double_clock() {
  const auto lock = enter();
  return device.clock();
}

void double_synchronized(uint64_t began) {
  const auto lock = enter();
  ++device.correlation;
  store_call(kSynchronize, 0, began);
}

void double_capture(int on) {
  const auto lock = enter();
  device.capturing = on != 0;
}

void double_fail_flushes(int result) {
  const auto lock = enter();
  device.flush_result = result;
}

int double_enabled() {
  const auto lock = enter();
  return static_cast<int>(device.kinds.size());
}

int double_switches() { return device.switches; }

// As Proton does: it takes the callbacks with no warning, and frees every buffer that it is handed.
void double_proton_start() {
  const auto lock = enter();
  device.requested = [](uint8_t** buffer, size_t* size, size_t*) {
    *buffer = static_cast<uint8_t*>(std::malloc(*size = 65536));
  };
  device.completed = [](void*, uint32_t, uint8_t* buffer, size_t, size_t) { std::free(buffer); };
}

int double_cupti_calls() { return device.calls; }

// CUPTI.

Result cuptiGetVersion(uint32_t* version) {
  ++device.calls;
  *version = device.version;
  return kSuccess;
}

Result cuptiGetResultString(Result result, const char** name) {
  *name = result == 35 ? "CUPTI_ERROR_INSUFFICIENT_PRIVILEGES" : "CUPTI_ERROR_UNKNOWN";
  return kSuccess;
}

Result cuptiGetCallbackName(uint32_t domain, uint32_t id, const char** name) {
  const std::map<std::pair<uint32_t, uint32_t>, const char*> names{
      {{kRuntimeDomain, kLaunchKernel}, "cudaLaunchKernel_v7000"},
      {{kRuntimeDomain, kGraphLaunch}, "cudaGraphLaunch_v10000"},
      {{kRuntimeDomain, kSynchronize}, "cudaDeviceSynchronize_v3020"},
      {{kRuntimeDomain, kMalloc}, "cudaMalloc_v3020"},
      {{kDriverDomain, kDriverLaunch}, "cuLaunchKernel"}};
  const auto found = names.find({domain, id});
  *name = found != names.end() ? found->second : nullptr;
  return found != names.end() ? kSuccess : 1;
}

Result cuptiSubscribe(void** subscriber, void (*)(), void*) {
  const auto lock = enter();
  *subscriber = &device;
  return std::exchange(device.subscribed, true) ? kMultipleSubscribers : kSuccess;
}

Result cuptiUnsubscribe(void*) {
  const auto lock = enter();
  device.subscribed = false;
  return kSuccess;
}

Result cuptiActivityRegisterCallbacks(BufferRequested requested, BufferCompleted completed) {
  const auto lock = enter();
  const bool is_in_use = !device.kinds.empty() || !device.buffers.empty();
  if (is_torchs(requested) && !is_torchs(device.requested) && is_in_use) {
    fail("torch found CUPTI in use");
  }
  device.requested = requested;
  device.completed = completed;
  return kSuccess;
}

// Kineto gives CUPTI the cycle counter as its clock, for good.
Result cuptiActivityRegisterTimestampCallback(uint64_t (*clock)()) {
  const auto lock = enter();
  if (!is_torchs(clock)) {
    fail("a second clock would corrupt the times");
  }
  if (std::exchange(device.has_own_clock, false)) {
    device.clock = clock;
    std::tie(device.first_time, device.first_ticks) = both_clocks();
  }
  return kSuccess;
}

Result cuptiActivitySetAttribute(uint32_t, size_t*, void*) { return kSuccess; }

Result cuptiActivityEnable(RecordKind kind) {
  const auto lock = enter();
  if (kind == static_cast<RecordKind>(3)) {
    fail("kernels were serialised");
  }
  refuse_during_capture();
  if (!std::exchange(device.was_used, true)) {
    std::this_thread::sleep_for(std::chrono::milliseconds(setting("DOUBLE_START_MILLIS")));
  }
  std::erase_if(device.left_out, [&](const auto& each) { return each.first == kind; });
  device.switches += kind == RecordKind::ConcurrentKernel ? 1 : 0;
  device.kinds.insert(kind);
  return setting("DOUBLE_ENABLE_RESULT");
}

Result cuptiActivityDisable(RecordKind kind) {
  const auto lock = enter();
  refuse_during_capture();
  for (Buffer& buffer : device.buffers) {
    for (Record& record : buffer.records) {
      record.false_end = record.false_end || (record.end > now() && kind_of(record.bytes.data()) == kind);
    }
  }
  device.kinds.erase(kind);
  return kSuccess;
}

// Before CUDA 12.6 these do not exist. torch must still link, so they get a version that `dlsym` passes over.
#ifdef DOUBLE_BEFORE_12_6
asm(".symver cuptiActivityEnableRuntimeApi, cuptiActivityEnableRuntimeApi@libcupti.so.13, remove");
asm(".symver cuptiActivityEnableDriverApi, cuptiActivityEnableDriverApi@libcupti.so.13, remove");
#endif
Result cuptiActivityEnableRuntimeApi(uint32_t function, uint8_t on) {
  return set_function(RecordKind::Runtime, function, on);
}
Result cuptiActivityEnableDriverApi(uint32_t function, uint8_t on) {
  return set_function(RecordKind::Driver, function, on);
}

Result cuptiActivityFlushAll(uint32_t flags) {
  auto lock = enter();
  if (device.flush_result < 0) {
    lock.unlock();
    std::this_thread::sleep_for(std::chrono::hours(1));
  }
  if (flags == kFlushForced && device.buffers.empty() && !is_torchs(device.requested)) {
    fail("a forced flush of nothing");
  }
  std::thread([&] {
    const auto [time, ticks] = both_clocks();
    std::ranges::shuffle(device.buffers, device.random);
    std::erase_if(device.buffers, [&](Buffer& buffer) {
      const bool finished =
          std::ranges::all_of(buffer.records, [&](const Record& each) { return each.end <= time; });
      if (flags != kFlushForced && (!finished || device.random() % 4 == 0)) {
        return false;
      }
      device.completed(nullptr, 0, buffer.bytes, buffer.size, fill(buffer, time, ticks));
      return true;
    });
  }).join();
  return device.flush_result;
}

Result cuptiActivityGetNextRecord(uint8_t* buffer, size_t used, RecordKind** record) {
  auto* at = reinterpret_cast<uint8_t*>(*record);
  at = at == nullptr ? buffer : at + size_of(kind_of(at));
  *record = reinterpret_cast<RecordKind*>(at);
  return at < buffer + used ? kSuccess : 12;
}

Result cuptiActivityGetNumDroppedRecords(void*, uint32_t, size_t* dropped) {
  const auto lock = enter();
  *dropped = std::exchange(device.dropped, 0);
  return kSuccess;
}

Result cuptiFinalize() { return setting("TEARDOWN_CUPTI") != 0 ? kSuccess : (fail("finalised"), kSuccess); }

// torch's own libraries import these too.
Result cuptiActivityEnableCudaEventDeviceTimestamps() { return kSuccess; }
Result cuptiActivityPopExternalCorrelationId() { return kSuccess; }
Result cuptiActivityPushExternalCorrelationId() { return kSuccess; }
Result cuptiEnableCallback() { return kSuccess; }
Result cuptiEnableDomain() { return kSuccess; }
}
