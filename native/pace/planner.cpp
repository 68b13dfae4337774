#include "pace/planner.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

#include "record/hash.h"

namespace otelprof {
namespace {

// Routine recording aims at this part of the budget. The rest pays for deep and overdue steps, for
// exporting, and for error in the estimate of cost.
constexpr double kRoutineShare = 0.4;
// Steps so short that their edges alone cost the budget still save a little, for the step that needs it.
constexpr double kLeastSpare = 0.1;
// Savings are capped, so that a quiet hour cannot buy a costly minute.
constexpr Nanos kSavingPeriod = 60 * kSecond;
// An unusual step may borrow this much, because it is the one that users will open.
constexpr Nanos kOverdraft = 100 * kMillisecond;

void smooth(double& average, Nanos sample) {
  const auto value = static_cast<double>(sample);
  average = average == 0 ? value : average + ((value - average) / 16);
}

}  // namespace

Plan Planner::plan(std::string_view name, Origin origin, int64_t ordinal, int64_t number) {
  const std::scoped_lock lock(mutex_);
  Pace& pace = entry_for(paces_, name).second;
  const Keep keep = keep_for(pace, ordinal, number);
  return {.level = level_for(pace, origin, keep, ordinal, number), .keep = keep};
}

Keep Planner::keep_for(Pace& pace, int64_t ordinal, int64_t number) {
  if (requested_ > 0) {
    --requested_;
    return Keep::Requested;
  }
  if (std::exchange(pace.after_slow, false)) {
    return Keep::AfterSlow;
  }
  if (ordinal < kEarlySteps) {
    return Keep::Early;
  }
  return pace.keep_stride != 0 && number % pace.keep_stride == 0 ? Keep::Periodic : Keep::No;
}

Level Planner::level_for(const Pace& pace, Origin origin, Keep keep, int64_t ordinal, int64_t number) const {
  if (keep == Keep::Requested) {
    return Level::Deep;
  }
  if (options_.level) {
    return *options_.level;
  }
  if (keep == Keep::Early) {
    // Start-up runs far more Python than any step, and a window has no edge to trace Python from.
    return ordinal == 0 || origin == Origin::Window ? Level::Ops : Level::Deep;
  }
  if (origin == Origin::Window) {
    return credit_ >= 0 ? Level::Ops : Level::Steps;
  }
  if (keep != Keep::No && credit_ > -static_cast<double>(kOverdraft)) {
    return Level::Deep;
  }
  // A hash and not a stride: it cannot fall into step with the job's own periodic work, and ranks,
  // which wait for whichever of them is recording, still choose the same steps.
  const bool drawn = as_fraction(scramble(static_cast<uint64_t>(number))) < pace.op_share;
  return drawn && credit_ >= 0 ? Level::Ops : Level::Steps;
}

void Planner::settle(const Bill& bill) {
  const std::scoped_lock lock(mutex_);
  if (bill.plan.keep != Keep::Early && bill.plan.keep != Keep::Requested) {
    const double earned = options_.budget * static_cast<double>(bill.wall);
    add_credit(std::max(earned - static_cast<double>(bill.fixed_cost), kLeastSpare * earned) -
               static_cast<double>(bill.op_cost));
  }
  if (bill.first) {
    return;
  }
  Pace& pace = entry_for(paces_, bill.name).second;
  smooth(pace.wall, bill.wall);
  smooth(pace.fixed_cost, bill.fixed_cost);
  if (bill.plan.level == Level::Ops || (bill.plan.level == Level::Deep && pace.op_cost == 0)) {
    smooth(pace.op_cost, bill.op_cost);
  }
  const double spare = (kRoutineShare * options_.budget * pace.wall) - pace.fixed_cost;
  pace.op_share = spare / std::max(pace.op_cost, 1.0);

  if (const Nanos last_start = std::exchange(pace.last_start, bill.start); last_start != 0) {
    smooth(pace.period, std::max(std::abs(bill.start - last_start), kMicrosecond));
    // Powers of two nest, so ranks whose estimates differ still share their periodic steps.
    const auto doublings = std::lround(std::log2(static_cast<double>(kKeepPeriod) / pace.period));
    pace.keep_stride = std::llround(std::exp2(std::max(doublings, 0L)));
  }
}

void Planner::add_credit(double amount) {
  credit_ = std::min(credit_ + amount, options_.budget * static_cast<double>(kSavingPeriod));
}

void Planner::earn(Nanos wall) {
  const std::scoped_lock lock(mutex_);
  add_credit(options_.budget * static_cast<double>(wall));
}

void Planner::charge(Nanos cost) {
  const std::scoped_lock lock(mutex_);
  add_credit(-static_cast<double>(cost));
}

void Planner::follow_slow_step(std::string_view name) {
  const std::scoped_lock lock(mutex_);
  entry_for(paces_, name).second.after_slow = true;
}

void Planner::request_deep_steps(int64_t steps) {
  const std::scoped_lock lock(mutex_);
  requested_ = std::max(requested_, steps);
}

Nanos Planner::allowance(std::string_view name, Nanos elapsed) {
  if (options_.level) {
    return std::numeric_limits<Nanos>::max();
  }
  const std::scoped_lock lock(mutex_);
  const double earned = options_.budget * static_cast<double>(elapsed);
  return kOverdraft + static_cast<Nanos>(credit_ + earned + (2 * entry_for(paces_, name).second.op_cost));
}

}  // namespace otelprof
