// The first steps of a name end before there is a baseline. They are judged as later ones come, so that one
// long step is not averaged into the usual ones.
#pragma once

#include <functional>
#include <list>

#include "diagnose/detector.h"
#include "totals/totals.h"

namespace otelprof {

class EarlySteps {
 public:
  struct Listener {
    // Takes the new row of each early step that has turned out not to be usual.
    std::function<void(const std::string& row)> replace_row;
    // Takes each of those steps that was slow, and was not only warming up.
    std::function<void(const Step&)> report_slow;
  };

  // Call it once the totals have the step.
  void add(Step& step, const std::string& row, Nanos cost, const SlowStepDetector& detector,
           StepTotals& totals, const Listener& listener);

 private:
  struct Early {
    // Without its ranges, ops and kernels.
    Step step;
    Nanos cost;
    std::string row;
    size_t place;
  };
  struct OfName {
    std::list<Early> steps;
    size_t seen = 0;
    size_t warming_up = 0;
  };

  SortedMap<OfName> by_name_;
};

}  // namespace otelprof
