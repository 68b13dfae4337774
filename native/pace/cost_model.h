#pragma once

#include <deque>

#include "convert/step.h"

namespace otelprof {

// Estimates what observing a step cost the job. It starts from the callbacks' time in a rehearsal,
// and corrects that wherever recorded steps are measurably longer than the steps just before them.
class CostModel {
 public:
  explicit CostModel(double rehearsed_nanos_per_op);

  void learn(const Step& step);
  [[nodiscard]] Nanos fixed_cost(const Step& step) const;
  [[nodiscard]] Nanos op_cost(const Step& step) const;

 private:
  double rehearsed_;
  double per_op_;
  std::deque<double> measured_;
  std::string last_name_;
  Nanos last_unrecorded_time_ = 0;
};

}  // namespace otelprof
