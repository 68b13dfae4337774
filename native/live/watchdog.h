#pragma once

#include <functional>
#include <string>

#include "convert/converter.h"
#include "live/stacks.h"
#include "pace/planner.h"

namespace otelprof {

// How the watchdog looks at the job and acts on it.
struct StepControls {
  std::function<void(StepId, Level)> set_level;
  std::function<void(StepId, bool had_work)> cut_window;
  ReadStacks read_stacks;
  std::function<bool(ThreadId)> is_inside_op;
};

// Looks after the steps that are still open: the overdue, the silent, the stuck and the windows. It
// runs on the drain thread after each pass, and reads no clock.
class Watchdog {
 public:
  Watchdog(Converter& converter, Planner& planner, StepControls controls, Nanos stall_after);

  void patrol(Nanos now);

 private:
  void sample(Step& step, Nanos now);
  void watch_overdue(Step& step, Nanos now);
  void watch_budget(Step& step, Nanos now);
  void watch_silence(Step& step, Nanos now);
  void watch_window(Step& step, Nanos now);
  void set_level(Step& step, Nanos now);

  Converter& converter_;
  Planner& planner_;
  StepControls controls_;
  Nanos stall_after_;
  Nanos last_patrol_ = 0;
};

}  // namespace otelprof
