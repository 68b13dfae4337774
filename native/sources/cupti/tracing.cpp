#include "sources/cupti/tracing.h"

#include <algorithm>
#include <array>

#include "sources/cupti/buffers.h"

namespace otelprof::cupti {
namespace {

constexpr std::array kWorkKinds{RecordKind::ConcurrentKernel, RecordKind::Memcpy, RecordKind::PeerMemcpy,
                                RecordKind::Memset};
// Of about 3 MB each. Under CUDA graphs, CUPTI 13.0 has been reported to fill its pool and then to give no
// valid time again. A small pool ends capture sooner there, but leaves the job its memory.
constexpr size_t kDeviceBuffers = 16;
constexpr size_t kDefaultDeviceBuffers = 250;
constexpr uint64_t kMaxInvalidInARow = 1000;

std::bitset<Launchers::kMaxId> launchers_in(const Library& library, uint32_t domain) {
  std::bitset<Launchers::kMaxId> found;
  for (uint32_t id = 1; id < Launchers::kMaxId; ++id) {
    const char* name = nullptr;
    if (library.cuptiGetCallbackName(domain, id, &name) == kSuccess && name != nullptr) {
      found[id] = starts_work(name);
    }
  }
  return found;
}

}  // namespace

Tracing::Tracing(const Library& library)
    : library_(library),
      launchers_{launchers_in(library, kRuntimeDomain), launchers_in(library, kDriverDomain)} {}

void Tracing::claim() {
  Buffers::instance();
  // The counter that stamps ops, so that a launch can be found among them.
  library_.check(library_.cuptiActivityRegisterTimestampCallback([]() -> uint64_t { return ticks_now(); }),
                 "take our clock");
  library_.check(library_.cuptiActivityRegisterCallbacks(Buffers::on_requested, Buffers::on_completed),
                 "take our buffers");
  limit_device_buffers(kDeviceBuffers);
}

void Tracing::release() { limit_device_buffers(kDefaultDeviceBuffers); }

void Tracing::limit_device_buffers(size_t count) {
  size_t size = sizeof count;
  library_.cuptiActivitySetAttribute(kDevicePoolLimit, &size, &count);
}

void Tracing::switch_on() {
  for (const RecordKind kind : kWorkKinds) {
    library_.check(library_.cuptiActivityEnable(kind), "record kernels and copies");
  }
  library_.check(switch_launchers(true), "record launches");
}

void Tracing::switch_off() noexcept {
  switch_launchers(false);
  for (const RecordKind kind : kWorkKinds) {
    library_.cuptiActivityDisable(kind);
  }
}

Result Tracing::switch_launchers(bool on) {
  if (library_.cuptiActivityEnableRuntimeApi == nullptr || library_.cuptiActivityEnableDriverApi == nullptr) {
    const auto set = on ? library_.cuptiActivityEnable : library_.cuptiActivityDisable;
    return std::max(set(RecordKind::Runtime), set(RecordKind::Driver));
  }
  // CUPTI may refuse functions that CUDA no longer has.
  Result best = UINT32_MAX;
  for (uint32_t id = 1; id < Launchers::kMaxId; ++id) {
    if (launchers_.runtime[id]) {
      best = std::min(best, library_.cuptiActivityEnableRuntimeApi(id, on ? 1 : 0));
    }
    if (launchers_.driver[id]) {
      best = std::min(best, library_.cuptiActivityEnableDriverApi(id, on ? 1 : 0));
    }
  }
  return best;
}

Ticks Tracing::collect(Batch& batch, bool forced) {
  Buffers& buffers = Buffers::instance();
  const Ticks start = ticks_now();

  if (!forced || buffers.oldest_lent()) {
    library_.check(library_.cuptiActivityFlushAll(forced ? kFlushForced : 0), "flush");
  }
  if (forced) {
    buffers.write_off_lent();
  }
  const Ticks delivered = std::min(start, buffers.oldest_lent().value_or(start));
  for (const std::span<uint8_t> buffer : buffers.take_completed()) {
    RecordKind* record = nullptr;
    while (library_.cuptiActivityGetNextRecord(buffer.data(), buffer.size(), &record) == kSuccess) {
      const size_t before = batch.work.size();
      const auto at = static_cast<size_t>(reinterpret_cast<uint8_t*>(record) - buffer.data());
      if (!decoder_.decode(buffer.subspan(std::min(at, buffer.size())), launchers_, batch)) {
        invalid_in_a_row_ += forced ? 0 : 1;
      } else if (batch.work.size() != before) {
        invalid_in_a_row_ = 0;
      }
    }
    buffers.give_back(buffer.data());
  }
  size_t dropped = 0;
  library_.cuptiActivityGetNumDroppedRecords(nullptr, 0, &dropped);
  batch.losses.add("gpu_records", "buffer_full", dropped);
  batch.losses.add("gpu_buffers", "pool_full", buffers.take_thrown_away());
  return delivered;
}

void Tracing::check_times() const {
  if (invalid_in_a_row_ >= kMaxInvalidInARow) {
    throw Unavailable("failed", "CUPTI no longer gives valid times");
  }
}

}  // namespace otelprof::cupti
