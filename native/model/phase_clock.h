#pragma once

#include <algorithm>
#include <array>
#include <functional>
#include <vector>

#include "record/events.h"

namespace otelprof {

using PhaseTimes = std::array<Nanos, kPhaseLabels.size() + kMaxOwnPhases>;

inline void add_times(PhaseTimes& sum, const PhaseTimes& times) {
  std::ranges::transform(sum, times, sum.begin(), std::plus());
}

// Time that passes within a step, but is not its work.
inline constexpr std::array kPauses{Phase::Eval, Phase::Checkpoint, Phase::Idle};

// A phase that no range marks, and that is known only once it is over.
struct InferredPhase {
  Phase phase = Phase::Other;
  Nanos start = 0;
  Nanos end = 0;
};

// Assigns each nanosecond of a step to one phase, the innermost. Time in no phase, or in `Optimizer.step`,
// stays undecided until a call of the model or a backward pass shows what it was.
class PhaseClock {
 public:
  // The clock at one moment.
  struct Mark {
    Nanos time;
    PhaseTimes times;
    size_t inferred;
  };
  // Where the step's end is known ahead, time stops there.
  explicit PhaseClock(Nanos start, Nanos end = INT64_MAX)
      : now_(start), end_(end), forward_from_(start), open_{Open{}} {}

  void enter(Phase phase, uint64_t token, Nanos time);
  void leave(uint64_t token, Nanos time);
  // Assigns the undecided time to the phases that are open, so that it cannot become `forward` later.
  void settle(Nanos time);

  // Assigns the undecided time to this phase, unless it was spent in another.
  void claim(Nanos time, Phase phase);
  // A stack sample that stands for this long has found the thread in a model's method, outside its layers. So
  // much of the undecided time goes to `phase`, which is `Forward` or `NoGrad`, rather than to `Other`.
  void sampled_in_model(Phase phase, Nanos time) {
    method_times_[phase == Phase::Forward ? 0 : 1].sampled += time;
  }
  // Takes over the sampled time for which the step before had no room.
  void follow(const PhaseClock& before) { method_times_ = before.method_times_; }
  Mark mark(Nanos time);
  // All the time since the mark was evaluation, whatever phases it seemed to have.
  void evaluated_since(const Mark& mark, Nanos time);
  void set_evaluating(bool evaluating) { evaluating_ = evaluating; }
  void count_next_fetch_as_evaluation() { fetch_evaluates_ = true; }
  // Undecided time is idle from now until `wake`, a fetch or a backward pass.
  void go_idle() { open_.front().phase = Phase::Idle; }
  void wake(Nanos time);

  // For a collective whose wait no call marks, as in DDP's reducer.
  void collective_launched(Nanos time);
  void collective_done(Nanos time);

  // `rest` takes the time that is still undecided.
  void finish(Nanos time, Phase rest);
  // A finished step's device spent this long on nothing but collectives.
  void waited_on_device(Nanos time);
  void replace_times(const PhaseTimes& times) { times_ = times; }
  // See `Step::append`.
  void append(const PhaseClock& tail);

  [[nodiscard]] const PhaseTimes& times() const { return times_; }
  [[nodiscard]] const std::vector<InferredPhase>& inferred() const { return inferred_; }
  // The phase of each moment of a finished step, in order. Only calls show waits for other ranks here.
  [[nodiscard]] std::vector<InferredPhase> timeline() const;
  [[nodiscard]] Phase current() const {
    return waiting_ && open_.back().phase != Phase::Gc ? Phase::Collective : open_.back().phase;
  }
  [[nodiscard]] bool inside(Phase phase) const;
  // Evaluation, a checkpoint, compilation or idling, if one is under way; else `Other`.
  [[nodiscard]] Phase pause() const;
  [[nodiscard]] bool saw_backward() const { return saw_backward_; }
  [[nodiscard]] bool optimizer_followed_backward() const { return optimizer_followed_backward_; }

 private:
  struct Open {
    Phase phase = Phase::Other;
    uint64_t token = 0;
    Nanos undecided = 0;

    [[nodiscard]] bool may_be_forward() const {
      return phase == Phase::Optimizer || (phase == Phase::Other && token == 0);
    }
  };

  // See `sampled_in_model`.
  struct MethodTime {
    Phase phase;
    Nanos sampled = 0;
    Nanos owed = 0;
  };

  void advance(Nanos time);
  void decide(Open& open, Phase phase);
  void end_wait(bool was_waiting);
  void infer(Phase phase, Nanos start);

  Nanos now_;
  Nanos end_;
  Nanos forward_from_;
  PhaseTimes times_{};
  std::vector<Open> open_;
  std::array<MethodTime, 2> method_times_{{{Phase::Forward}, {Phase::NoGrad}}};
  std::vector<InferredPhase> inferred_;
  // The innermost open phase over time. It stops growing when it is full.
  std::vector<InferredPhase> marked_;
  int collectives_ = 0;
  // Time since the last launch of a collective, which is waiting unless the thread moves on first.
  Nanos wait_ = 0;
  bool waiting_ = false;
  bool saw_backward_ = false;
  bool evaluating_ = false;
  bool fetch_evaluates_ = false;
  bool optimizer_followed_backward_ = false;
};

}  // namespace otelprof
