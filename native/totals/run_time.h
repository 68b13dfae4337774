#pragma once

#include <deque>

#include "model/step.h"

namespace otelprof {

// Divides a run's wall time into parts that add up to it.
class RunTime {
 public:
  // Without these, as for a recorded profile, the run lasts from its first step to its last.
  void begin_at(Nanos time) { begin_ = time; }
  void extend_to(Nanos time) { end_ = time; }
  [[nodiscard]] Nanos end() const { return end_; }

  void add(const Step& step);
  // `after` has the phases of what followed the last step, such as a last evaluation.
  [[nodiscard]] std::map<std::string_view, Nanos> parts(const PhaseTimes& after) const;

 private:
  // Gives the time that no earlier step covered. A server's steps overlap.
  Nanos cover(Interval step);

  std::optional<Nanos> begin_;
  Nanos end_ = 0;
  std::optional<Interval> all_steps_;
  std::deque<Interval> recent_;
  Nanos start_up_ = 0;
  Nanos working_ = 0;
  PhaseTimes paused_{};
};

}  // namespace otelprof
