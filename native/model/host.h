// What the operating system says of the job.
#pragma once

#include <array>
#include <cstdint>
#include <numeric>

#include "base/time.h"

namespace otelprof {

// Why a thread that had work to do was not running.
enum class HostWait : uint8_t { Core, Quota, Paused, Paging, Gil };
inline constexpr std::array kHostWaitLabels{"core", "quota", "paused", "paging", "gil"};

// Of one thread. None of these times overlap.
struct HostUse {
  Nanos& operator[](HostWait reason) { return waits[static_cast<size_t>(reason)]; }
  Nanos operator[](HostWait reason) const { return waits[static_cast<size_t>(reason)]; }
  [[nodiscard]] Nanos waited() const { return std::reduce(waits.begin(), waits.end()); }

  std::array<Nanos, kHostWaitLabels.size()> waits{};
  Nanos cpu = 0;
};

// The process's private memory, in bytes. All are 0 if they cannot be read.
struct HostMemory {
  uint64_t resident = 0;
  uint64_t peak = 0;
  // Allocated, whether or not it has been touched: now, and when the first step ran.
  uint64_t mapped = 0;
  uint64_t first_mapped = 0;
};

}  // namespace otelprof
