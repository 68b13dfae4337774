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
  // Call it once the totals have the step. `on_slow` is given each early step that has turned out slow.
  void add(Step& step, Nanos cost, const SlowStepDetector& detector, StepTotals& totals,
           const std::function<void(const Step&)>& on_slow);

 private:
  struct Early {
    // Without its ranges, ops and kernels.
    Step step;
    Nanos cost;
    // What it has added to the usual steps.
    UsualSteps share;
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
