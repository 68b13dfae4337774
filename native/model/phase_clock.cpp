#include "model/phase_clock.h"

#include <algorithm>
#include <utility>

namespace otelprof {
namespace {

constexpr size_t kMaxOpen = 64;
constexpr size_t kMaxInferred = 4096;
constexpr Nanos kMostOwed = 250 * kMillisecond;

// An inferred phase takes the time that was undecided, and evaluation takes all. Both lists are in order.
std::vector<InferredPhase> overlaid(const std::vector<InferredPhase>& marked,
                                    const std::vector<InferredPhase>& inferred, bool takes_optimizer) {
  std::vector<InferredPhase> parts;
  auto over = inferred.begin();
  for (InferredPhase rest : marked) {
    const bool is_undecided =
        rest.phase == Phase::Other || (takes_optimizer && rest.phase == Phase::Optimizer);
    while (rest.start < rest.end) {
      over = std::find_if(over, inferred.end(),
                          [&](const InferredPhase& each) { return each.end > rest.start; });
      const bool is_covered = over != inferred.end() && over->start <= rest.start;
      const Nanos end =
          over == inferred.end() ? rest.end : std::min(rest.end, is_covered ? over->end : over->start);
      const bool is_taken = is_covered && (is_undecided || over->phase == Phase::Eval);
      parts.push_back({is_taken ? over->phase : rest.phase, std::exchange(rest.start, end), end});
    }
  }
  return parts;
}

}  // namespace

void PhaseClock::advance(Nanos time) {
  const Nanos elapsed = std::max<Nanos>(std::min(time, end_) - now_, 0);
  const Phase phase = open_.back().phase;
  if (!marked_.empty() && (marked_.back().phase == phase || marked_.size() >= kMaxInferred)) {
    marked_.back().end = now_ + elapsed;
  } else if (elapsed != 0) {
    marked_.push_back({phase, now_, now_ + elapsed});
  }
  now_ += elapsed;
  (current() == Phase::Collective ? wait_ : open_.back().undecided) += elapsed;
}

void PhaseClock::decide(Open& open, Phase phase) {
  if (&open == open_.data()) {
    for (MethodTime& method : method_times_) {
      // A sample can stand for more time than is undecided, so the rest is taken later.
      const Nanos sampled = std::exchange(method.sampled, 0);
      if (phase == Phase::Other) {
        const Nanos moved = std::min(method.owed + sampled, open.undecided);
        method.owed = std::min(method.owed + sampled - moved, kMostOwed);
        times_[index(method.phase)] += moved;
        open.undecided -= moved;
      }
    }
  }
  times_[index(phase)] += std::exchange(open.undecided, 0);
}

void PhaseClock::end_wait(bool was_waiting) {
  (was_waiting ? times_[index(Phase::Collective)] : open_.back().undecided) += std::exchange(wait_, 0);
  waiting_ = false;
}

void PhaseClock::infer(Phase phase, Nanos start) {
  if (!inferred_.empty() && inferred_.back().phase == phase && inferred_.back().end == start) {
    inferred_.back().end = now_;
  } else if (inferred_.size() < kMaxInferred) {
    inferred_.push_back({phase, start, now_});
  }
}

bool PhaseClock::inside(Phase phase) const {
  return std::ranges::find(open_, phase, &Open::phase) != open_.end();
}

Phase PhaseClock::pause() const {
  if (inside(Phase::Checkpoint)) {
    return Phase::Checkpoint;
  }
  if (evaluating_ || inside(Phase::Eval)) {
    return Phase::Eval;
  }
  if (inside(Phase::Idle)) {
    return Phase::Idle;
  }
  return inside(Phase::Compile) ? Phase::Compile : Phase::Other;
}

void PhaseClock::settle(Nanos time) {
  advance(time);
  for (Open& open : open_) {
    decide(open, open.phase);
  }
  forward_from_ = now_;
}

void PhaseClock::claim(Nanos time, Phase phase) {
  advance(time);
  for (Open& open : open_) {
    decide(open, open.may_be_forward() || (&open == open_.data()) ? phase : open.phase);
  }
  if (open_.size() == 1 || open_.back().may_be_forward()) {
    infer(phase, forward_from_);
  }
  forward_from_ = now_;
}

void PhaseClock::wake(Nanos time) {
  if (open_.front().phase == Phase::Idle) {
    settle(time);
    open_.front().phase = Phase::Other;
  }
}

void PhaseClock::enter(Phase phase, uint64_t token, Nanos time) {
  // The compiler traces backward passes and optimizers without running them.
  if (open_.size() >= kMaxOpen || (phase != Phase::Gc && inside(Phase::Compile))) {
    return;
  }
  // Evaluation has its own fetches and collectives.
  const bool is_fetch = phase == Phase::Data;
  if ((inside(Phase::Eval) && phase != Phase::Checkpoint) ||
      (is_fetch && std::exchange(fetch_evaluates_, false))) {
    phase = Phase::Eval;
  }
  if (phase == Phase::Data || phase == Phase::Backward) {
    wake(time);
  }
  advance(time);
  // A collection may be another thread's, and says nothing of whether this one still waits.
  if (phase != Phase::Gc) {
    end_wait(false);
  }
  if (phase == Phase::Backward && !inside(Phase::Backward)) {
    claim(time, Phase::Forward);
    saw_backward_ = true;
    optimizer_followed_backward_ = false;
  }
  open_.push_back({.phase = phase, .token = token});
}

void PhaseClock::leave(uint64_t token, Nanos time) {
  const auto open = std::ranges::find(open_.begin() + 1, open_.end(), token, &Open::token);
  if (open == open_.end()) {
    return;
  }
  const Phase phase = open->phase;
  advance(time);
  if (phase == Phase::Collective) {
    // What the call launched may still be waited for at the end of a backward pass.
    times_[index(phase)] += std::exchange(wait_, 0);
  } else if (phase != Phase::Gc) {
    // A backward pass cannot return before its last collective has.
    end_wait(phase == Phase::Backward);
  }
  decide(*open, phase);
  open_.erase(open);
  optimizer_followed_backward_ = optimizer_followed_backward_ || phase == Phase::Optimizer;
  if (phase == Phase::Data || phase == Phase::Backward || phase == Phase::Checkpoint ||
      phase == Phase::Eval) {
    settle(time);
  }
}

void PhaseClock::collective_launched(Nanos time) {
  advance(time);
  // A thread that launches another was not blocked on the last.
  end_wait(false);
  ++collectives_;
  waiting_ = true;
}

void PhaseClock::collective_done(Nanos time) {
  collectives_ = std::max(collectives_ - 1, 0);
  if (collectives_ == 0 && waiting_) {
    advance(time);
    waiting_ = false;
    // Gradients are reduced while the backward pass runs on. Only its last reduction is waited for.
    if (!inside(Phase::Backward)) {
      end_wait(true);
    }
  }
}

PhaseClock::Mark PhaseClock::mark(Nanos time) {
  advance(time);
  Mark mark{.time = now_, .times = times_, .inferred = inferred_.size()};
  mark.times[index(Phase::Collective)] += wait_;
  for (const Open& open : open_) {
    mark.times[index(open.phase)] += open.undecided;
  }
  return mark;
}

void PhaseClock::evaluated_since(const Mark& mark, Nanos time) {
  settle(time);
  wait_ = 0;
  times_ = mark.times;
  times_[index(Phase::Eval)] += now_ - mark.time;
  inferred_.resize(mark.inferred);
  if (!inferred_.empty()) {
    inferred_.back().end = std::min(inferred_.back().end, mark.time);
  }
  infer(Phase::Eval, mark.time);
}

void PhaseClock::finish(Nanos time, Phase rest) {
  advance(time);
  end_wait(true);
  // In a step that only infers, the calls of the model are of that phase too.
  const Nanos rest_from =
      rest == Phase::Forward && !inferred_.empty() ? inferred_.front().start : forward_from_;
  marked_ = overlaid(marked_, {{rest, rest_from, now_}}, false);
  decide(open_.front(), open_.front().phase == Phase::Idle ? Phase::Idle : rest);
  settle(time);
  // A step that only infers is one forward pass, which needs no span of its own.
  if (rest == Phase::Forward) {
    times_[index(rest)] += std::exchange(times_[index(Phase::NoGrad)], 0);
    std::erase_if(inferred_, [](const InferredPhase& each) { return each.phase != Phase::Eval; });
  }
}

// The host waits for this at its next synchronisation, which no range marks. So the time is taken from the
// longest phases, which most likely held that wait.
void PhaseClock::waited_on_device(Nanos time) {
  std::array phases{Phase::Forward, Phase::Backward, Phase::Optimizer, Phase::Other};
  std::ranges::sort(phases, std::greater(), [&](Phase phase) { return times_[index(phase)]; });
  Nanos& collective = times_[index(Phase::Collective)];
  for (const Phase phase : phases) {
    const Nanos moved = std::clamp<Nanos>(time - collective, 0, times_[index(phase)]);
    times_[index(phase)] -= moved;
    collective += moved;
  }
}

std::vector<InferredPhase> PhaseClock::timeline() const { return overlaid(marked_, inferred_, true); }

void PhaseClock::append(const PhaseClock& tail) {
  marked_.insert(marked_.end(), tail.marked_.begin(), tail.marked_.end());
  add_times(times_, tail.times_);
  inferred_.insert(inferred_.end(), tail.inferred_.begin(), tail.inferred_.end());
}

}  // namespace otelprof
