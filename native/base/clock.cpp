#include "base/clock.h"

#include <algorithm>
#include <ctime>
#include <limits>
#include <utility>

namespace otelprof {
namespace {

Nanos read_clock(clockid_t clock) {
  timespec now{};
  clock_gettime(clock, &now);
  return (now.tv_sec * kSecond) + now.tv_nsec;
}

// Reads two clocks at one instant. The tightest of a few tries is one that was not preempted.
template <class Outer, class Inner>
std::pair<int64_t, int64_t> read_together(Outer outer, Inner inner) {
  std::pair<int64_t, int64_t> best;
  int64_t tightest = std::numeric_limits<int64_t>::max();
  for (int attempt = 0; attempt < 3; ++attempt) {
    const auto before = static_cast<int64_t>(outer());
    const int64_t middle = inner();
    const int64_t width = static_cast<int64_t>(outer()) - before;
    if (width < tightest) {
      tightest = width;
      best = {before + (width / 2), middle};
    }
  }
  return best;
}

}  // namespace

Nanos monotonic_now() { return read_clock(CLOCK_MONOTONIC); }

Nanos thread_cpu_time() { return read_clock(CLOCK_THREAD_CPUTIME_ID); }

Nanos unix_offset() {
  const auto [monotonic, wall] = read_together(monotonic_now, [] { return read_clock(CLOCK_REALTIME); });
  return wall - monotonic;
}

ClockReading ClockReading::now() {
  const auto [ticks, time] = read_together(ticks_now, monotonic_now);
  return {.ticks = static_cast<Ticks>(ticks), .time = time};
}

void TickScale::advance(ClockReading next) {
  from_ = std::exchange(to_, next);
  const auto elapsed = static_cast<double>(to_.time - from_.time);
  if (to_.ticks > from_.ticks) {
    nanos_per_tick_ = elapsed / static_cast<double>(to_.ticks - from_.ticks);
  } else if (nanos_per_tick_ > 0) {
    // The counter has restarted, as when a virtual machine migrates. Count back from the new reading.
    from_.ticks = to_.ticks - static_cast<Ticks>(elapsed / nanos_per_tick_);
  }
}

void TickHistory::add(ClockReading reading) {
  constexpr size_t kMaxReadings = 1024;
  while (readings_.size() >= kMaxReadings ||
         (!readings_.empty() && readings_.back().ticks >= reading.ticks)) {
    readings_.pop_front();
  }
  readings_.push_back(reading);
}

Nanos TickHistory::time_of(Ticks ticks) const {
  const auto after = std::ranges::lower_bound(readings_, ticks, {}, &ClockReading::ticks);
  const bool inside = after != readings_.begin() && after != readings_.end();
  TickScale scale(inside ? *(after - 1) : readings_.front());
  scale.advance(inside ? *after : readings_.back());
  return scale.time_of(ticks);
}

}  // namespace otelprof
