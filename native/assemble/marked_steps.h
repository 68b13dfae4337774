// Which marked step each thread works for, and how many of them run at once.
#pragma once

#include <optional>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "model/step.h"

namespace otelprof {

class MarkedSteps {
 public:
  void begin(Step& step);
  void take_turn(Step& step, const Stamp& stamp, const StepSwitch& change);
  // The thread is about to run a model for the step.
  static void infer_on(Step& step, ThreadId thread);
  void end(Step& step, Nanos time);
  // The thread's calls have turned out to be parts of training, so the thread is no server.
  void disown(ThreadId thread) { owners_.erase(thread); }
  void thread_exited(ThreadId thread);

  // The innermost step that the thread runs. It is null between its steps, and empty if it has had none.
  [[nodiscard]] std::optional<Step*> of(ThreadId thread) const;

 private:
  static void choose_leader(Step& step);
  void leave(Step& step, ThreadId thread);
  void count_in_flight(Step& step, Nanos time, bool is_in_flight);

  // Innermost last.
  std::unordered_map<ThreadId, std::vector<Step*>> by_thread_;
  // The threads that have had steps of their own. One that has only helped may next help unannounced.
  std::unordered_set<ThreadId> owners_;
  // Without nested steps, and without generators that wait for their consumers.
  std::vector<Step*> in_flight_;
  Nanos counted_up_to_ = 0;
};

}  // namespace otelprof
