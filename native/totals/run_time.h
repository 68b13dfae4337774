#pragma once

#include <deque>
#include <map>

#include "model/step.h"

namespace otelprof {

// The time that steps have covered. Steps come in about the order of their ends.
class CoveredTime {
 public:
  // Gives the part of the step that no earlier one covered.
  Nanos add(Interval step);

 private:
  // The oldest stretches are joined to save space, so a stretch may have gaps.
  struct Stretch {
    Interval span;
    Nanos covered = 0;
  };

  std::deque<Stretch> recent_;
};

// Divides a run's wall time into parts that add up to it.
class RunTime {
 public:
  // Without these, as for a recorded profile, the run lasts from its first step to its last.
  void begin_at(Nanos time) { begin_ = time; }
  void extend_to(Nanos time) { end_ = time; }
  [[nodiscard]] Nanos end() const { return end_; }

  void add(const Step& step);
  // Gives the part of the step that earlier steps of its thread covered. Call it once for each step.
  Nanos add_to_its_thread(const Step& step);
  // `after` has the phases of what followed the last step, such as a last evaluation.
  [[nodiscard]] std::map<std::string_view, Nanos> parts(const PhaseTimes& after) const;

 private:
  std::optional<Nanos> begin_;
  Nanos end_ = 0;
  std::optional<Interval> all_steps_;
  CoveredTime by_any_thread_;
  std::map<ThreadId, CoveredTime> by_thread_;
  // Of the steps that are not windows.
  std::optional<Nanos> last_step_end_;
  Nanos start_up_ = 0;
  Nanos working_ = 0;
  // Windows count as steps only in a recorded profile, and in a job that has no others.
  Nanos in_windows_ = 0;
  PhaseTimes paused_{};
};

}  // namespace otelprof
