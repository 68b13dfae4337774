#include "schedule/coverage.h"

#include <algorithm>

#include "base/hash.h"

namespace otelprof {
namespace {

constexpr size_t kMaxDeepShapes = 64;
constexpr size_t kRecentSteps = 64;
constexpr size_t kLeastRecentSteps = 8;
// A single odd step may never come again, however long it took.
constexpr int kLeastUncoveredSteps = 2;
constexpr unsigned kMostWaitDoublings = 32;

}  // namespace

StepShape StepShape::of(const Step& step) {
  const Tokens tokens = step.inference.tokens.value_or(Tokens{});
  const int64_t token_count = tokens.output != 0 ? tokens.output : tokens.input;
  return {step.kind(), token_count != 0 ? token_count : step.evidence.input.elements};
}

bool StepShape::is_like(const StepShape& other) const {
  const auto [smaller, larger] = std::minmax(size, other.size);
  return larger - smaller <= smaller && kind == other.kind;
}

void DeepCoverage::add(const Ended& step) {
  const bool is_covered =
      std::ranges::any_of(deep_, [&](const StepShape& deep) { return deep.is_like(step.shape); });
  recent_.push_front({step.shape, step.time, is_covered});
  recent_.resize(std::min(recent_.size(), kRecentSteps));
  last_number_ = step.number;
  // An attempt that was cut short counts too, or a shape that the budget cannot pay for would be tried
  // forever.
  if (step.is_deep || step.is_attempt) {
    remember_deep(step.shape);
  }
  if (step.is_attempt) {
    misses_in_a_row_ = is_covered ? misses_in_a_row_ + 1 : 0;
    steps_to_wait_ = (uint64_t{1} << std::min(misses_in_a_row_ / 2, kMostWaitDoublings)) - 1;
  } else if (steps_to_wait_ != 0) {
    --steps_to_wait_;
  }
  // A planned step may be dropped, and is then never reported.
  if (step.is_attempt || (attempt_ && step.number > *attempt_)) {
    attempt_.reset();
  }
  wants_attempt_ = steps_to_wait_ == 0 && is_mostly_uncovered();
  period_ = wants_attempt_ ? period() : 0;
}

void DeepCoverage::remember_deep(const StepShape& shape) {
  std::erase(deep_, shape);
  deep_.push_front(shape);
  deep_.resize(std::min(deep_.size(), kMaxDeepShapes));
  for (Recent& step : recent_) {
    step.is_covered = step.is_covered || shape.is_like(step.shape);
  }
}

bool DeepCoverage::is_mostly_uncovered() const {
  Nanos lead = 0;
  int uncovered = 0;
  for (const Recent& step : recent_) {
    lead += step.is_covered ? -step.time : step.time;
    uncovered += step.is_covered ? 0 : 1;
  }
  return recent_.size() >= kLeastRecentSteps && uncovered >= kLeastUncoveredSteps && lead > 0;
}

size_t DeepCoverage::period() const {
  const auto are_alike = [](const Recent& one, const Recent& other) {
    return one.is_covered == other.is_covered;
  };
  for (size_t steps = 1; steps <= recent_.size() / 2; ++steps) {
    if (std::equal(recent_.begin() + static_cast<ptrdiff_t>(steps), recent_.end(), recent_.begin(),
                   are_alike)) {
      return steps;
    }
  }
  return 0;
}

bool DeepCoverage::may_be_uncovered(int64_t number) const {
  if (period_ == 0 || number <= last_number_) {
    // Attempts at even intervals could fall on the same kind of step every time.
    return scramble(static_cast<uint64_t>(number)) % 2 == 0;
  }
  const uint64_t ahead = (static_cast<uint64_t>(number) - static_cast<uint64_t>(last_number_)) % period_;
  return !recent_[(period_ - ahead) % period_].is_covered;
}

bool DeepCoverage::begin_attempt(int64_t number) {
  if (!wants_attempt_ || attempt_ || !may_be_uncovered(number)) {
    return false;
  }
  attempt_ = number;
  return true;
}

}  // namespace otelprof
