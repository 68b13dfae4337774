#include "record/recorder.h"

#include <doctest/doctest.h>

#include <map>
#include <random>
#include <thread>

namespace otelprof::testing {
namespace {

std::string text_for(uint64_t token) { return std::string(token * 7919 % 300, static_cast<char>(token)); }

// Each thread counts its tokens up from 0, so a gap's size says where the count goes on.
struct Checker {
  void on(const Stamp& stamp, const RangeBegin& range) {
    // While all lanes are taken, a new thread's records are counted as dropped, with no ring to hold a gap.
    uint64_t& expected = next.try_emplace(stamp.thread, range.token).first->second;
    CHECK_EQ(range.token, expected++);
    CHECK(stamp.text == text_for(range.token));
    ++seen;
  }
  void on(const Stamp& stamp, const Gap& gap) {
    if (const auto known = next.find(stamp.thread); known != next.end()) {
      known->second += gap.records;
    }
  }
  void on(const Stamp& stamp, const ThreadExit& /*exit*/) { next.erase(stamp.thread); }
  void on(const Stamp& /*stamp*/, const ThreadSeen& /*seen*/) {}
  template <class T>
  void on(const Stamp& /*stamp*/, const T& /*event*/) {
    ++others;
  }

  void drain() {
    scale.advance(ClockReading::now());
    Recorder::instance().drain(scale, *this);
  }

  TickScale scale{ClockReading::now()};
  std::map<ThreadId, uint64_t> next;
  uint64_t seen = 0;
  uint64_t others = 0;
};

void write_ranges(uint64_t from, uint64_t to) {
  for (uint64_t token = from; token < to; ++token) {
    Recorder::emit(RangeBegin{token}, text_for(token));
  }
}

TEST_CASE("under stress every record arrives whole and in order or is counted") {
  Recorder::instance().discard();
  Checker checker;
  std::atomic<bool> writing = true;
  std::atomic<uint64_t> written = 0;
  std::jthread writers([&] {
    std::mt19937 random(0);
    // More threads in all than there are lanes.
    for (int wave = 0; wave < 300; ++wave) {
      std::array<std::jthread, 5> threads;
      for (std::jthread& thread : threads) {
        const uint64_t count = random() % 600;
        written += count;
        thread = std::jthread(write_ranges, 0, count);
      }
    }
    writing = false;
  });
  while (writing) {
    checker.drain();
  }
  checker.drain();
  CHECK_EQ(checker.seen + Recorder::instance().take_dropped(), written.load());
  CHECK_GT(checker.seen, 0);
}

TEST_CASE("a full pool drops ranges but not step edges and recovers") {
  Recorder::instance().discard();
  Checker checker;
  write_ranges(0, 200'000);
  Recorder::emit(StepEnd{1});
  checker.drain();
  const uint64_t dropped = Recorder::instance().take_dropped();
  CHECK(dropped > 0);
  CHECK_EQ(checker.others, 1U);
  write_ranges(200'000, 201'000);
  checker.drain();
  CHECK_EQ(checker.seen + dropped, 201'000U);
}

TEST_CASE("records from before a restart of the counter do not block their ring") {
  Recorder::instance().discard();
  Checker checker;
  checker.drain();
  write_ranges(0, 10);
  for (const Ticks ticks : {100, 200}) {
    checker.scale.advance({.ticks = ticks, .time = monotonic_now()});
    Recorder::instance().drain(checker.scale, checker);
  }
  CHECK_EQ(checker.seen, 10U);
}

TEST_CASE("ticks become the time at which they were read") {
  TickScale scale({.ticks = 1000, .time = 500});
  scale.advance({.ticks = 4000, .time = 1500});
  CHECK_EQ(scale.time_of(2500), 1000);
  // The counter restarts.
  scale.advance({.ticks = 10, .time = 2000});
  CHECK_EQ(scale.time_of(4), 1998);
  scale.advance({.ticks = 310, .time = 2100});
  CHECK_EQ(scale.time_of(160), 2050);
}

}  // namespace
}  // namespace otelprof::testing
