#include "record/own_time.h"

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <utility>

#include "record/recorder.h"

namespace otelprof::own_time {
namespace {

constexpr Nanos kLeastRecorded = 10 * kMicrosecond;
// A short section that takes longer than this has lost its core, and that wait is no work of ours.
constexpr Nanos kLongestSection = 100 * kMicrosecond;

// 0 while nothing is counted.
std::atomic<double> tick_length = 0;

struct ThreadSums {
  OwnTime unrecorded;
  // Of the open short section. The weight is 0 if there is none.
  Ticks began = 0;
  uint32_t weight = 0;
  Account account = Account::Fixed;
  bool is_in_long_section = false;
};
constinit thread_local ThreadSums thread_sums;

void add(ThreadSums& sums, Account account, Nanos time) {
  OwnTime& unrecorded = sums.unrecorded;
  (account == Account::Fixed ? unrecorded.fixed : unrecorded.of_ops) += time;
  if (unrecorded.fixed + unrecorded.of_ops >= kLeastRecorded &&
      tick_length.load(std::memory_order_relaxed) != 0) {
    Recorder::emit(std::exchange(unrecorded, {}));
  }
}

void add_short_section(ThreadSums& sums) {
  const auto ticks = static_cast<double>(static_cast<int64_t>(ticks_now() - sums.began));
  const auto time = static_cast<Nanos>(ticks * tick_length.load(std::memory_order_relaxed));
  add(sums, sums.account, with_refills(std::clamp<Nanos>(time * sums.weight, 0, kLongestSection)));
}

}  // namespace

void start(double nanos_per_tick) {
  [[maybe_unused]] static const int registered = pthread_atfork(nullptr, nullptr, [] {
    stop();
    thread_sums = {};
  });
  tick_length = nanos_per_tick;
}

void stop() { tick_length = 0; }

bool Section::begin(Account account, uint32_t weight) {
  ThreadSums& sums = thread_sums;
  if (sums.weight != 0 || sums.is_in_long_section || tick_length.load(std::memory_order_relaxed) == 0) {
    return false;
  }
  sums.account = account;
  sums.weight = weight;
  sums.began = ticks_now();
  return true;
}

void Section::end() {
  ThreadSums& sums = thread_sums;
  add_short_section(sums);
  sums.weight = 0;
}

// A short section around this one is paused meanwhile.
void LongSection::begin(Account account) {
  ThreadSums& sums = thread_sums;
  if (tick_length.load(std::memory_order_relaxed) == 0 || std::exchange(sums.is_in_long_section, true)) {
    return;
  }
  add_short_section(sums);
  account_ = account;
  began_ = thread_cpu_time();
}

void LongSection::end() {
  ThreadSums& sums = thread_sums;
  if (const Nanos began = std::exchange(began_, 0);
      began != 0 && std::exchange(sums.is_in_long_section, false)) {
    add(sums, account_, thread_cpu_time() - began);
    sums.began = ticks_now();
  }
}

}  // namespace otelprof::own_time
