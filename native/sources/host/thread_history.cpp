#include "sources/host/thread_history.h"

#include <algorithm>
#include <utility>

namespace otelprof {
namespace {

constexpr size_t kMaxPoints = 1024;
constexpr Nanos kLongestGuess = 35 * kMillisecond;
// A thread that slept and also faulted once has not been paging all that time.
constexpr Nanos kLongestFault = 5 * kMillisecond;

}  // namespace

void ThreadHistory::add(const ThreadReading& reading) {
  const ThreadReading last = std::exchange(last_, reading);
  if (points_.empty()) {
    points_.push_back({reading.time});
    return;
  }
  HostUse use = points_.back().so_far;
  use.cpu += reading.cpu - last.cpu;
  // Linux adds a wait to `run_queue` only once it is over.
  Nanos queued = reading.run_queue - last.run_queue;
  if (reading.slices != last.slices) {
    queued -= std::min(queued, std::exchange(unconfirmed_, 0));
  }
  const Nanos throttled = std::min(queued, reading.throttled);
  use[HostWait::Quota] += throttled;
  use[HostWait::Core] += queued - throttled;

  Nanos left = std::max<Nanos>(reading.time - last.time - (reading.cpu - last.cpu) - queued, 0);
  const auto take = [&](HostWait reason, Nanos time) {
    use[reason] += std::min(time, left);
    left -= std::min(time, left);
  };
  take(HostWait::Paused, reading.paused);
  if (last.is_runnable && reading.is_runnable && reading.slices == last.slices) {
    // It never slept, so it is still in the queue, or a hypervisor has taken its core.
    unconfirmed_ += reading.cpu == last.cpu ? left : 0;
    take(HostWait::Core, left);
  }
  take(HostWait::Paging, (reading.major_faults - last.major_faults) * kLongestFault);
  if (const Nanos at_most = (reading.major_faults - last.major_faults) * kLongestFault; at_most > 0) {
    // From a fast disk, most of a fault's time is the kernel's own work.
    const Nanos in_kernel = std::min({reading.system - last.system, reading.cpu - last.cpu, at_most});
    use[HostWait::Paging] += in_kernel;
    use.cpu -= in_kernel;
  }
  take(HostWait::Gil, reading.waits_for_gil ? left : 0);
  // A parallel op lasts as long as its slowest thread. This one meanwhile sleeps, or spins.
  const Nanos for_helper = std::min(reading.helper_queued, left + reading.cpu - last.cpu);
  use[HostWait::Core] += for_helper;
  use.cpu -= std::max<Nanos>(for_helper - left, 0);

  if (points_.size() == kMaxPoints) {
    // The older half is thinned, so that a step of any length still has points near its start.
    size_t place = 0;
    std::erase_if(points_, [&](const Point&) {
      ++place;
      return place < kMaxPoints / 2 && place % 2 == 0;
    });
  }
  points_.push_back({reading.time, use});
}

HostUse ThreadHistory::at(Nanos time) const {
  if (points_.size() < 2 || time <= points_.front().time) {
    return {};
  }
  // A short step is passed on before the reading that follows it, so the last interval stands in for that
  // one.
  const auto later =
      std::min(std::ranges::upper_bound(points_, time, {}, &Point::time), std::prev(points_.end()));
  time = std::min(time, points_.back().time + kLongestGuess);
  const Point& earlier = *std::prev(later);
  const double share =
      static_cast<double>(time - earlier.time) / static_cast<double>(later->time - earlier.time);
  const auto blend = [share](Nanos from, Nanos to) {
    return from + static_cast<Nanos>(share * static_cast<double>(to - from));
  };
  HostUse use{.cpu = blend(earlier.so_far.cpu, later->so_far.cpu)};
  std::ranges::transform(earlier.so_far.waits, later->so_far.waits, use.waits.begin(), blend);
  return use;
}

HostUse ThreadHistory::between(Nanos start, Nanos end) const {
  const HostUse before = at(start);
  HostUse use = at(end);
  use.cpu -= before.cpu;
  std::ranges::transform(use.waits, before.waits, use.waits.begin(), std::minus());
  return use;
}

}  // namespace otelprof
