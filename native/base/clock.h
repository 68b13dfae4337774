#pragma once

#include <cstdint>
#include <deque>

#include "base/time.h"

namespace otelprof {

using Ticks = uint64_t;

Nanos monotonic_now();
// Of the calling thread.
Nanos thread_cpu_time();

// Unix time minus monotonic time, as of now. Durations come from the monotonic clock and each trace
// is shifted once, so a system clock that jumps moves traces but never stretches one.
Nanos unix_offset();

inline Ticks ticks_now() {
#if defined(__x86_64__)
  return __builtin_ia32_rdtsc();
#else
  return static_cast<Ticks>(monotonic_now());
#endif
}

// One instant on both clocks.
struct ClockReading {
  Ticks ticks = 0;
  Nanos time = 0;
  static ClockReading now();
};

// Turns cycle counts into monotonic time by interpolating between the last two clock readings. Every
// record lies between the readings of the pass that reads it, so error never accumulates.
class TickScale {
 public:
  explicit TickScale(ClockReading start) : from_(start), to_(start) {}

  void advance(ClockReading next);
  [[nodiscard]] ClockReading previous() const { return from_; }
  [[nodiscard]] ClockReading latest() const { return to_; }
  [[nodiscard]] Nanos time_of(Ticks ticks) const {
    const auto elapsed = static_cast<int64_t>(ticks - from_.ticks);
    return from_.time + static_cast<Nanos>(static_cast<double>(elapsed) * nanos_per_tick_);
  }

 private:
  ClockReading from_;
  ClockReading to_;
  double nanos_per_tick_ = 0;
};

// Converts cycle counts that are reported late, as a GPU's are. It gives the same result that `TickScale`
// gave at the time, so a kernel's launch falls inside the op that made it.
class TickHistory {
 public:
  void add(ClockReading reading);
  [[nodiscard]] Nanos time_of(Ticks ticks) const;

 private:
  std::deque<ClockReading> readings_;
};

}  // namespace otelprof
