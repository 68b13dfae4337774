#include "record/clock.h"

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

Nanos unix_offset() {
  const auto [monotonic, wall] = read_together(monotonic_now, [] { return read_clock(CLOCK_REALTIME); });
  return wall - monotonic;
}

Anchor Anchor::now() {
  const auto [ticks, time] = read_together(ticks_now, monotonic_now);
  return {.ticks = static_cast<Ticks>(ticks), .time = time};
}

void TickScale::advance(Anchor next) {
  from_ = std::exchange(to_, next);
  // A counter can restart, as when a virtual machine migrates. The last rate then stands.
  if (to_.ticks > from_.ticks) {
    nanos_per_tick_ =
        static_cast<double>(to_.time - from_.time) / static_cast<double>(to_.ticks - from_.ticks);
  }
}

}  // namespace otelprof
