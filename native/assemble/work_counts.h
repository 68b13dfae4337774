#pragma once

#include <set>
#include <string>

#include "model/step.h"

namespace otelprof {

// The samples, tokens and other work that the user or a trainer has counted.
class WorkCounts {
 public:
  // `step` is null between marked steps.
  void add(Step* step, std::string_view unit, const Work& work) {
    auto& [label, total] = entry_for(all_, unit, kMaxUnits);
    if (work.from_trainer && counted_by_user_.contains(label)) {
      return;
    }
    double& part = (step != nullptr ? step->work : outside_steps_)[label];
    // The trainer may have counted this very batch.
    if (!work.from_trainer && counted_by_user_.insert(label).second) {
      total -= std::exchange(part, 0);
    }
    total += work.amount;
    part += work.amount;
  }

  [[nodiscard]] const SortedMap<double>& all() const { return all_; }
  [[nodiscard]] const SortedMap<double>& outside_steps() const { return outside_steps_; }

 private:
  static constexpr size_t kMaxUnits = 16;

  SortedMap<double> all_;
  SortedMap<double> outside_steps_;
  std::set<std::string> counted_by_user_;
};

}  // namespace otelprof
