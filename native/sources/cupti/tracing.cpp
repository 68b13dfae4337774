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

// Empty if no function has that number.
std::string_view function_name(const Library& library, uint32_t domain, uint32_t id) {
  const char* name = nullptr;
  return library.cuptiGetCallbackName(domain, id, &name) == kSuccess && name != nullptr ? name : "";
}

Launchers launchers_in(const Library& library) {
  Launchers found;
  for (uint32_t id = 1; id < Launchers::kMaxId; ++id) {
    const auto name_in = [&](uint32_t domain) { return function_name(library, domain, id); };
    if (const std::string_view sync = synchronisation(name_in(kRuntimeDomain)); !sync.empty()) {
      found.synchronisations[id] = sync;
    }
    found.runtime[id] = starts_work(name_in(kRuntimeDomain)) || found.synchronisations.contains(id);
    found.driver[id] = starts_work(name_in(kDriverDomain));
  }
  return found;
}

// Sets one end of the bounds to this moment, moved by about `slack` nanoseconds on either clock.
void set_to_now(TimeBounds& bounds, Nanos Interval::* end, Nanos slack) {
  bounds.unix_time.*end = monotonic_now() + unix_offset() + slack;
  bounds.ticks.*end = std::max<Nanos>(static_cast<Nanos>(ticks_now()) + slack, 1);
}

}  // namespace

Tracing::Tracing(const Library& library) : library_(library), launchers_(launchers_in(library)) {}

void Tracing::claim() {
  Buffers::instance().take_completed();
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
  set_to_now(bounds_, &Interval::start, -kSecond);
  bounds_.ends_in_unwanted_work = false;
  is_on_ = true;
  for (const RecordKind kind : kWorkKinds) {
    library_.check(library_.cuptiActivityEnable(kind), "record kernels and copies");
  }
  library_.check(switch_launchers(true), "record launches");
}

void Tracing::switch_off(bool were_wanted) noexcept {
  set_to_now(bounds_, &Interval::end, 0);
  bounds_.ends_in_unwanted_work = !were_wanted;
  is_on_ = false;
  switch_launchers(false);
  for (const RecordKind kind : kWorkKinds) {
    library_.cuptiActivityDisable(kind);
  }
}

// Once a CUDA context exists, enabling single functions has no effect in CUPTI 13.0. So all functions are
// enabled, and then those that neither launch work nor wait for it are disabled.
Result Tracing::switch_launchers(bool on) {
  const auto set = on ? library_.cuptiActivityEnable : library_.cuptiActivityDisable;
  const Result result = std::max(set(RecordKind::Runtime), set(RecordKind::Driver));
  const bool can_filter =
      library_.cuptiActivityEnableRuntimeApi != nullptr && library_.cuptiActivityEnableDriverApi != nullptr;
  for (uint32_t id = 1; on && can_filter && id < Launchers::kMaxId; ++id) {
    if (!launchers_.runtime[id] && !function_name(library_, kRuntimeDomain, id).empty()) {
      library_.cuptiActivityEnableRuntimeApi(id, 0);
    }
    if (!launchers_.driver[id] && !function_name(library_, kDriverDomain, id).empty()) {
      library_.cuptiActivityEnableDriverApi(id, 0);
    }
  }
  return result;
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
  const std::vector<Buffers::Completed> completed = buffers.take_completed();
  if (is_on_) {
    set_to_now(bounds_, &Interval::end, kMillisecond);
  }
  for (const auto& [bytes, used] : completed) {
    const std::span<uint8_t> buffer(bytes.get(), used);
    RecordKind* record = nullptr;
    while (library_.cuptiActivityGetNextRecord(buffer.data(), buffer.size(), &record) == kSuccess) {
      const size_t before = batch.work.size();
      const auto at = static_cast<size_t>(reinterpret_cast<uint8_t*>(record) - buffer.data());
      if (!decoder_.decode(buffer.subspan(std::min(at, buffer.size())), launchers_, bounds_, batch)) {
        invalid_in_a_row_ += forced ? 0 : 1;
      } else if (batch.work.size() != before) {
        invalid_in_a_row_ = 0;
      }
    }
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
