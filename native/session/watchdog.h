#pragma once

#include <functional>
#include <string>

#include "model/stacks.h"
#include "session/converter.h"
#include "session/sampler.h"

namespace otelprof {

// How the watchdog looks at the job and acts on it.
struct StepControls {
  std::function<void(StepId, Level)> set_level;
  std::function<void(StepId, bool had_work)> cut_window;
  std::function<void(StepId)> end_marked;
  std::function<void(StepId)> end_loop;
  ReadStacks read_stacks;
  ReadWorker read_worker;
  ReadBusyWorkers read_busy_workers;
  std::function<bool(ThreadId)> is_inside_op;
  std::function<bool(ThreadId)> is_in_repeated_call;
  ReadCpuTime read_cpu_time;
};

// Watches the open steps. It samples their stacks, records the ops of those that are overdue, reports those
// that have stalled, stops recording those that overspend, and ends windows. It runs on the drain thread
// after each pass, and reads no clock.
class Watchdog {
 public:
  Watchdog(Converter& converter, Planner& planner, StepControls controls, Nanos stall_after);

  void check(Nanos now);
  [[nodiscard]] bool has_stalled_step() const;

 private:
  struct Watch {
    // The level in force, which can differ from the step's plan.
    Level level = Level::Steps;
    bool over_budget = false;
    Nanos stalled_at = 0;
  };

  Watch& watch(const Step& step) {
    return watches_.try_emplace(step.begin.id, Watch{step.begin.plan.level}).first->second;
  }
  void watch_first_step(const Step& step, Nanos now);
  void watch_overdue(Step& step, Nanos now);
  void watch_budget(Step& step, Nanos now);
  void watch_silence(Step& step, Nanos now);
  void watch_left_behind(Step& step, Nanos now);
  void watch_window(Step& step, Nanos now);
  void set_level(Step& step, Nanos now);

  Converter& converter_;
  Planner& planner_;
  StepControls controls_;
  StackSampler sampler_;
  GapSampler gap_sampler_;
  Nanos stall_after_;
  std::map<StepId, Watch> watches_;
  Nanos last_check_ = 0;
};

}  // namespace otelprof
