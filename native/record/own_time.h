// Measures the time that the job's threads spend in otelprof's code. Each thread keeps its own sums, and
// records them as an `OwnTime` event every few microseconds of them. Sections may nest, and each moment is
// counted once.
#pragma once

#include "base/clock.h"

namespace otelprof::own_time {

// `Fixed` is paid at any level, and `Ops` only for recording ops and their details.
enum class Account : uint8_t { Fixed, Ops };

// A job's own code fills the caches between two of our calls. So a short section's time goes on fetching our
// code and data, each line of which displaces one that the job must then fetch again.
constexpr Nanos with_refills(Nanos time) { return 2 * time; }

// Nothing is counted until `start`, because nothing would read the events.
void start(double nanos_per_tick);
void stop();

// Times a short section with the cycle counter.
class Section {
 public:
  explicit Section(Account account = Account::Fixed) : Section(account, 1) {}
  ~Section() {
    if (weight_ != 0) {
      end();
    }
  }
  Section(const Section&) = delete;
  Section& operator=(const Section&) = delete;

 protected:
  // The section stands for `weight` like it. With 0 it is not timed.
  Section(Account account, uint32_t weight) : weight_(weight != 0 && begin(account, weight) ? weight : 0) {}

 private:
  static bool begin(Account account, uint32_t weight);
  static void end();

  uint32_t weight_;
};

// For a section that takes little longer than reading the counter does. Only some are timed. `turn` is a
// counter that the calling thread keeps for this.
class SampledSection : public Section {
 public:
  SampledSection(uint32_t& turn, Account account) : Section(account, take_turn(turn) ? kPeriod : 0) {}

 private:
  // A prime does not keep time with the job's loops.
  static constexpr uint32_t kPeriod = 17;

  static bool take_turn(uint32_t& turn) {
    turn = turn + 1 == kPeriod ? 0 : turn + 1;
    return turn == 0;
  }
};

// Times a section that may be long, or may wait for the GIL, with the thread's CPU clock. There is no
// destructor: at exit, Python unwinds a daemon thread in the middle of such a section.
class LongSection {
 public:
  void begin(Account account);
  void end();

 private:
  Account account_ = Account::Fixed;
  // 0 if it is not timed.
  Nanos began_ = 0;
};

class ScopedLongSection {
 public:
  explicit ScopedLongSection(Account account) { section_.begin(account); }
  ~ScopedLongSection() { section_.end(); }
  ScopedLongSection(const ScopedLongSection&) = delete;
  ScopedLongSection& operator=(const ScopedLongSection&) = delete;

 private:
  LongSection section_;
};

}  // namespace otelprof::own_time
