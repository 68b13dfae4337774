#include "sources/cupti/decoder.h"

#include <algorithm>
#include <array>
#include <optional>

#include "base/utf8.h"

namespace otelprof::cupti {
namespace {

constexpr size_t kMaxNameBytes = size_t{16} << 20U;
constexpr size_t kLongestName = 8192;

// Some records are shorter than our declaration, and may be the last in their buffer.
template <class Record>
Record read(std::span<const uint8_t> bytes) {
  Record record{};
  std::ranges::copy(bytes.first(std::min(sizeof record, bytes.size())), reinterpret_cast<uint8_t*>(&record));
  return record;
}

template <size_t Count>
std::string label(const std::array<const char*, Count>& labels, uint8_t number) {
  return labels[number < Count ? number : 0];
}

// As torch.profiler spells it.
std::string name_of(const TransferRecord& copy) {
  constexpr std::array kDirections{"?",    "HtoD", "DtoH", "HtoA", "AtoH", "AtoA",
                                   "AtoD", "DtoA", "DtoD", "HtoH", "PtoP"};
  constexpr std::array kMemories{"Unknown", "Pageable", "Pinned",        "Device",
                                 "Array",   "Managed",  "Device Static", "Managed Static"};
  return "Memcpy " + label(kDirections, copy.direction) + " (" + label(kMemories, copy.source) + " -> " +
         label(kMemories, copy.destination) + ")";
}

bool is_possible(uint64_t start, uint64_t end) { return start != 0 && start <= end && end <= INT64_MAX; }

}  // namespace

bool starts_work(std::string_view function) {
  const auto has = [&](std::string_view part) { return function.find(part) != std::string_view::npos; };
  return (has("Launch") || has("Memcpy") || has("Memset")) && !has("HostFunc") && !has("Node");
}

bool Decoder::decode(std::span<const uint8_t> record, const Launchers& launchers, Batch& batch) {
  if (batch.launches.size() + batch.work.size() >= Batch::kMaxRecords) {
    batch.losses.add("gpu_records", "queue_full");
    return true;
  }
  std::optional<LaunchedWork> work;
  switch (const auto kind = read<RecordKind>(record)) {
    case RecordKind::ConcurrentKernel: work = work_of(read<KernelRecord>(record), batch.losses); break;
    case RecordKind::Memcpy:
    case RecordKind::PeerMemcpy:
    case RecordKind::Memset: work = work_of(read<TransferRecord>(record), batch.losses); break;
    case RecordKind::Runtime:
    case RecordKind::Driver: {
      const auto call = read<CallRecord>(record);
      const auto& known = kind == RecordKind::Runtime ? launchers.runtime : launchers.driver;
      if (call.function < Launchers::kMaxId && known[call.function] && call.result == 0 &&
          is_possible(call.start, call.end)) {
        batch.launches.push_back({call.correlation, call.thread, static_cast<Nanos>(call.start)});
      }
      break;
    }
    // Another tool has asked for it.
    default: break;
  }
  if (work && !is_possible(static_cast<uint64_t>(work->work.start), static_cast<uint64_t>(work->work.end))) {
    batch.losses.add("gpu_records", "invalid_time");
    // Its step need not wait for it any longer.
    batch.work.push_back({.correlation = work->correlation, .lost = true});
    return false;
  }
  if (work) {
    batch.work.push_back(*work);
  }
  return true;
}

LaunchedWork Decoder::work_of(const KernelRecord& record, Losses& losses) {
  return {{.kind = Kind::Kernel,
           .start = static_cast<Nanos>(record.start),
           .end = static_cast<Nanos>(record.end),
           .name = keep(record.name != nullptr ? record.name : "unnamed", true, losses),
           .device = record.device,
           .stream = record.stream,
           .grid = {record.grid[0], record.grid[1], record.grid[2]},
           .block = {record.block[0], record.block[1], record.block[2]},
           .registers = record.registers,
           .shared_bytes = int64_t{record.static_shared} + record.dynamic_shared},
          record.correlation};
}

LaunchedWork Decoder::work_of(const TransferRecord& record, Losses& losses) {
  const bool set = record.kind == RecordKind::Memset;
  return {{.kind = set ? Kind::Memset : Kind::Memcpy,
           .start = static_cast<Nanos>(record.start),
           .end = static_cast<Nanos>(record.end),
           .name = set ? "Memset" : keep(name_of(record), false, losses),
           .device = record.device,
           .stream = record.stream,
           .bytes = static_cast<int64_t>(record.bytes)},
          record.kind == RecordKind::PeerMemcpy ? record.peer_correlation : record.correlation};
}

// By content, since an unloaded module's addresses are used again.
std::string_view Decoder::keep(std::string_view raw, bool mangled, Losses& losses) {
  if (const auto known = names_.find(raw); known != names_.end()) {
    return known->second;
  }
  if (name_bytes_ > kMaxNameBytes) {
    losses.add("names", "table_full");
    return "other";
  }
  std::string key(raw);
  std::string name(first_bytes(valid_utf8(mangled ? demangled(key.c_str()) : key), kLongestName));
  name_bytes_ += key.size() + name.size() + 128;
  return names_.emplace(std::move(key), std::move(name)).first->second;
}

}  // namespace otelprof::cupti
