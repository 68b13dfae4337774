// Job threads ask for plans; the drain thread reports what finished steps cost. One mutex, held
// briefly and a few times a step, guards everything.
#pragma once

#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>

#include "record/events.h"

namespace otelprof {

// Step names that get a counter, a pace and a baseline of their own.
inline constexpr size_t kMaxStepNames = 64;

// The entry for a step name. Names past the limit share one.
template <class Map>
auto& entry_for(Map& by_name, std::string_view name, size_t limit = kMaxStepNames) {
  auto found = by_name.find(name);
  if (found == by_name.end()) {
    found = by_name.try_emplace(std::string(by_name.size() < limit ? name : "other")).first;
  }
  return *found;
}

struct PaceOptions {
  // Empty: as the budget allows.
  std::optional<Level> level;
  double budget = 0.01;
  bool keep_all = false;
};

// What a finished step took, and what observing it cost.
struct Bill {
  std::string_view name;
  Plan plan;
  bool first = false;
  Nanos start = 0;
  // Without evaluation and checkpoints.
  Nanos wall = 0;
  // Paid at any level.
  Nanos fixed_cost = 0;
  Nanos op_cost = 0;
};

// Chooses each step's level, and whether it is kept whatever happens in it.
class Planner {
 public:
  static constexpr int64_t kEarlySteps = 3;
  static constexpr Nanos kKeepPeriod = 30 * kSecond;

  explicit Planner(PaceOptions options) : options_(options) {}

  // `ordinal` counts the name's steps in this process, whatever the job numbers them.
  Plan plan(std::string_view name, Origin origin, int64_t ordinal, int64_t number);

  void settle(const Bill& bill);
  // Time that passed in no step, and cost that belongs to none.
  void earn(Nanos wall);
  void charge(Nanos cost);

  void follow_slow_step(std::string_view name);
  void request_deep_steps(int64_t steps);

  // What a step that has run this long may still spend on ops.
  Nanos allowance(std::string_view name, Nanos elapsed);
  [[nodiscard]] const PaceOptions& options() const { return options_; }

 private:
  struct Pace {
    double wall = 0;
    double period = 0;
    double fixed_cost = 0;
    double op_cost = 0;
    Nanos last_start = 0;
    // Both are 0 until the name's steps have been measured.
    int64_t keep_stride = 0;
    double op_share = 0;
    bool after_slow = false;
  };

  Keep keep_for(Pace& pace, int64_t ordinal, int64_t number);
  [[nodiscard]] Level level_for(const Pace& pace, Origin origin, Keep keep, int64_t ordinal,
                                int64_t number) const;
  void add_credit(double amount);

  const PaceOptions options_;
  std::mutex mutex_;
  std::map<std::string, Pace, std::less<>> paces_;
  double credit_ = 0;
  int64_t requested_ = 0;
};

}  // namespace otelprof
