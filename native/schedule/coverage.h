// Whether the deep steps of one name stand for its recent steps, and which step to record if they do not. The
// planner's mutex guards it.
#pragma once

#include <deque>
#include <optional>

#include "model/step.h"

namespace otelprof {

// What must match for one step to stand for another in the analysis.
struct StepShape {
  static StepShape of(const Step& step);
  // The kinds are equal, and the sizes are within a factor of 2.
  [[nodiscard]] bool is_like(const StepShape& other) const;
  bool operator==(const StepShape&) const = default;

  StepKind kind;
  // Output tokens, else input tokens, else the elements of the model's inputs.
  int64_t size = 0;
};

// A step is covered if it is like some deep step. A step's shape is known only once it has ended, so each
// extra deep step is an attempt, which misses if that step was covered already.
class DeepCoverage {
 public:
  struct Ended {
    StepShape shape;
    int64_t number = 0;
    Nanos time = 0;
    // All of it was recorded at level `deep`.
    bool is_deep = false;
    bool is_attempt = false;
  };

  void add(const Ended& step);
  // True if the step with this number should be deep. No other is until that one has ended.
  bool begin_attempt(int64_t number);

 private:
  struct Recent {
    StepShape shape;
    Nanos time = 0;
    bool is_covered = false;
  };

  void remember_deep(const StepShape& shape);
  [[nodiscard]] bool is_mostly_uncovered() const;
  // After how many steps the pattern of covered and uncovered ones repeats, or 0.
  [[nodiscard]] size_t period() const;
  [[nodiscard]] bool may_be_uncovered(int64_t number) const;

  // The newest comes first in both.
  std::deque<StepShape> deep_;
  std::deque<Recent> recent_;
  int64_t last_number_ = 0;
  // The next two members are set in `add`, so that the job's thread has no loop to run.
  bool wants_attempt_ = false;
  size_t period_ = 0;
  // The number of the step that is being attempted.
  std::optional<int64_t> attempt_;
  unsigned misses_in_a_row_ = 0;
  uint64_t steps_to_wait_ = 0;
};

}  // namespace otelprof
