// The part of the assembler that opens, closes, merges and passes on steps.
#include <algorithm>
#include <ranges>
#include <utility>

#include "assemble/assembler.h"

namespace otelprof {
namespace {

// How long a training step is held back, in case another optimizer extends it.
constexpr Nanos kHold = 150 * kMillisecond;
constexpr Nanos kProvisionalHold = 10 * kSecond;

// Which phase has the time between a step's last marked phase and its end.
Phase rest_of(const Step& step) {
  if (!step.phases.saw_backward()) {
    const bool only_loaded = step.begin.first && !step.ran_a_model();
    return step.begin.origin == Origin::Train || only_loaded ? Phase::Other : Phase::Forward;
  }
  // A compiled optimizer opens no range.
  const bool ended_by_optimizer =
      step.begin.origin == Origin::Train && !step.outcome.failure && !step.outcome.stall;
  return ended_by_optimizer && !step.phases.optimizer_followed_backward() ? Phase::Optimizer : Phase::Other;
}

void end_at(Step& step, Nanos time) {
  step.root().end = std::max(time, step.root().start);
  step.phases.finish(step.root().end, rest_of(step));
}

Nanos planned_at(const Step& window) {
  return window.progress.planned_at != 0 ? window.progress.planned_at : window.root().start;
}

// A process that never trained has no `train` steps, so its start-up is reported as window 0.
void become_window(Step& step) {
  step.begin.origin = Origin::Window;
  step.name = Name("window");
}

// An optimizer that was built before otelprof started is not seen until it steps.
void become_first_training_step(Step& window, const Step& next) {
  window.begin.origin = Origin::Train;
  window.begin.first = true;
  window.begin.number = next.begin.number - 1;
  window.name = Name("train");
}

}  // namespace

Step& Assembler::add_step(const Stamp& stamp, const StepBegin& begin) {
  Step& step = *(open_[begin.id] = std::make_unique<Step>(stamp, begin));
  if (begin.plan.level == Level::Deep) {
    step.recording.detail_limit = detail_limit_;
    step.memory.footprint.emplace();
  }
  step.recording.follows_deep_step = std::exchange(last_was_deep_, step.is_deep() && !begin.first);
  step.gpu.capture = capturing_ ? Capture::Whole : Capture::None;
  memory_.lifetimes().begin(step);
  return step;
}

void Assembler::on(const Stamp& stamp, const StepBegin& begin) {
  if (begin.origin == Origin::Marked) {
    split_window(stamp.time);
  }
  const Nanos start = begin.began_at != 0 ? std::min(begin.began_at, stamp.time) : stamp.time;
  Step& step = add_step({start, stamp.thread, stamp.text}, begin);
  if (begin.origin == Origin::Marked) {
    marked_.begin(step);
    note_other_step(stamp, step);
    infers_ = infers_ || (begin.found && (!begin.tentative || trusts_tentative_));
    note_activity(&step, stamp.time);
  } else {
    switch_automatic(step);
  }
  if (std::ranges::none_of(open_, [](const auto& open) { return open.second->is_deep(); })) {
    memory_.forget_unobserved();
  }
}

// A window never overlaps another step. What the window holds so far is passed on, and the rest waits until
// no other step is open.
void Assembler::split_window(Nanos time) {
  if (automatic_ == nullptr || automatic_->begin.origin != Origin::Window ||
      (automatic_->progress.first_work == 0 && automatic_->tree.nodes.size() == 1)) {
    return;
  }
  std::unique_ptr<Step> part = close(*automatic_, nullptr, time);
  StepBegin begin = part->begin;
  begin.plan.keep = Keep::No;
  automatic_ = loops_[begin.loop].open = &add_step({time, part->root().thread, part->name.text}, begin);
  automatic_->progress.planned_at = planned_at(*part);
  automatic_->progress.was_split = true;
  pass_on(std::move(part));
}

// `other` is a marked step that begins or ends, or a training step that begins.
void Assembler::note_other_step(const Stamp& stamp, const Step& other) {
  for (const auto& [number, loop] : loops_) {
    Step& step = *loop.open;
    if (step.begin.origin == Origin::Window) {
      // The window has no work while another step is open.
      step.progress.planned_at = planned_at(step);
      step.root().start = stamp.time;
      step.phases = PhaseClock(stamp.time);
    } else if (&step != &other) {
      Progress& progress = step.progress;
      progress.first_other_step =
          progress.first_other_step != 0 ? progress.first_other_step : other.root().start;
      progress.last_other_step = trains_ ? stamp.time : 0;
      // A marked step takes the ops of its thread.
      const bool takes_ops = trains_ && other.begin.origin == Origin::Marked && !other.begin.tentative &&
                             step.root().thread == stamp.thread;
      step.recording.has_gaps = step.recording.has_gaps || (step.recording.records_ops && takes_ops);
    }
  }
}

// Each of several loops keeps its thread, and their steps share the device.
void Assembler::run_beside_other_loops(Step& next, const Step* last) {
  if (last != nullptr) {
    next.begin.python_thread = last->begin.python_thread;
  }
  for (const auto& [number, loop] : loops_) {
    Step& step = *loop.open;
    step.root().thread = loop.thread;
    step.concurrency.most = std::max(step.concurrency.most, static_cast<int>(loops_.size()));
    // Until the second loop began, the first was given the work of both threads.
    step.recording.perturbed =
        step.recording.perturbed || (last == nullptr && loops_.size() == 2 && &step != &next);
  }
  note_other_step({next.root().start, next.root().thread, {}}, next);
}

void Assembler::switch_automatic(Step& next) {
  const Nanos time = next.root().start;
  if (next.begin.follows_optimizer != 0) {
    drop_tentative_calls();
    end_pause(next.root().thread, true);
  }
  Loop& loop = loops_[next.begin.loop];
  Step* last = std::exchange(loop.open, automatic_ = &next);
  if (last == nullptr || loops_.size() == 1) {
    loop.thread = next.root().thread;
  }
  if (loops_.size() > 1) {
    run_beside_other_loops(next, last);
  }
  if (last == nullptr) {
    return;
  }
  if (next.begin.origin == Origin::Window) {
    become_window(*last);
  } else if (next.begin.follows_optimizer != 0 && last->begin.origin == Origin::Window) {
    become_first_training_step(*last, next);
  }
  // Beside other steps, a range that went on into the next window would make that window overlap them.
  const bool cuts_ranges = next.begin.origin == Origin::Window && (infers_ || open_.size() > 2);
  std::unique_ptr<Step> ended = close(*last, cuts_ranges ? nullptr : &next, time);
  if (next.begin.origin == Origin::Train) {
    trains_ = true;
    forward_passes_.job_trains();
    next.phases.follow(ended->phases);
    ended->counts.optimizers = next.begin.follows_optimizer;
    note_activity(&next, time);
  }
  if (next.begin.tentative) {
    hold_tentative(std::move(ended));
    return;
  }
  if (next.begin.follows_optimizer != 0) {
    ended = merge_tentative(std::move(ended));
  }
  if (!next.begin.extends_previous) {
    release_held(loop);
    loop.held = std::move(ended);
  } else if (loop.held) {
    loop.held->append(*ended);
  } else {
    // The step that this belongs to has been passed on already. Marking it `first` keeps it out of the
    // histogram and the baseline.
    ended->begin.first = ended->begin.remainder = true;
    --ended->begin.number;
    loop.held = std::move(ended);
  }
  loop.held_until = time + (next.begin.provisional || next.begin.may_be_extended ? kProvisionalHold : kHold);
  if (loop.held->begin.origin == Origin::Window) {
    release_held(loop);
  }
}

std::unique_ptr<Step> Assembler::close(Step& step, Step* next, Nanos time) {
  ranges_.cut(step, next, time);
  if (step.begin.origin == Origin::Window && step.progress.first_work != 0 && !step.outcome.failure) {
    time = std::ranges::max(step.tree.nodes, {}, &Node::end).end;
  }
  // Start-up stays open during other steps for as long as it may become a training step.
  if (const Nanos other = step.progress.first_other_step;
      step.begin.origin == Origin::Window && other != 0 && other < time) {
    time = other;
    step.phases = PhaseClock(step.root().start);
  }
  if (step.begin.origin == Origin::Marked) {
    marked_.end(step, time);
  }
  // A generator that nobody resumed has been over since its last value.
  if (std::optional<StepThreads::Yield>& yield = step.threads.yield; yield && !step.outcome.failure) {
    time = yield->time;
    step.phases = std::move(yield->phases);
  }
  end_at(step, time);
  if (step.is_deep()) {
    memory_.lifetimes().finish(step);
  }
  return std::move(open_.extract(step.begin.id).mapped());
}

void Assembler::on(const Stamp& stamp, const StepEnd& end) {
  Step* step = find(end.id);
  if (step == nullptr) {
    return;
  }
  std::unique_ptr<Step> ended = close(*step, nullptr, stamp.time);
  if (step->begin.origin != Origin::Marked) {
    // The user marks steps from here on, or the thread has stopped training, so the step is dropped.
    auto loop = loops_.extract(step->begin.loop);
    automatic_ = loops_.empty() ? nullptr : loops_.begin()->second.open;
    release_held(loop.mapped());
    ranges_.release_nodes(*ended);
  } else {
    note_activity(nullptr, stamp.time);
    note_other_step(stamp, *step);
    if (step->begin.follows_training) {
      hold_after_training(std::move(ended));
    } else if (end.is_dropped || (step->begin.tentative && has_run_backward_ && !trusts_tentative_)) {
      give_to_training(*ended);
    } else if (step->begin.tentative) {
      hold_tentative(std::move(ended));
    } else {
      pass_on(std::move(ended));
    }
  }
}

void Assembler::release_held(Loop& loop) {
  if (loop.held) {
    pass_on(std::move(loop.held));
  }
}

void Assembler::pass_on(std::unique_ptr<Step> step) {
  const Nanos now = step->root().end;
  // The parts of a window that was split need a number each.
  if (step->begin.origin == Origin::Window && step->progress.first_work != 0) {
    last_window_ = step->begin.number = std::max(step->begin.number, last_window_ + 1);
  }
  pending_.hold(std::move(step));
  pending_.release(now, oldest_unheld());
}

void Assembler::replay(const RecordedStep& recorded) {
  Step step(recorded.start, recorded.begin);
  step.recording.detail_limit = detail_limit_;
  step.gpu.capture = Capture::Whole;
  step.gpu.profile = recorded.profile;
  // A live window starts at its first op, but a recorded one may have only kernels.
  step.progress.first_work = INT64_MIN;
  step.phases = PhaseClock(recorded.start.time, recorded.end);
  automatic_ = &step;
  recorded.play([this](const Stamp& stamp, const RecordedEvent& event) {
    std::visit([&](const auto& each) { on(stamp, each); }, event);
  });
  automatic_ = nullptr;
  details_.forget_all();
  end_at(step, recorded.end);
  memory_.lifetimes().finish(step);
  pending_.deliver(step);
}

void Assembler::advance(Nanos now) {
  for (auto& [number, loop] : loops_) {
    // An optimizer that is under way may yet extend the last step.
    const PhaseClock& phases = loop.open->phases;
    const bool stepping =
        !phases.saw_backward() && now < loop.held_until + kProvisionalHold && phases.inside(Phase::Optimizer);
    if (now >= loop.held_until && !stepping) {
      release_held(loop);
    }
  }
  release_overdue_tentative(now);
  pending_.release(now, oldest_unheld());
  if (names_.crowded()) {
    forget_names(now);
  }
}

Nanos Assembler::oldest_unheld() const {
  Nanos oldest = INT64_MAX;
  for (const auto& [number, loop] : loops_) {
    oldest = loop.held ? std::min(oldest, loop.held->root().start) : oldest;
  }
  for (const auto& [thread, pause] : pauses_) {
    // The first is null while it is being passed on.
    for (const std::unique_ptr<Step>& call : pause.calls | std::views::take(2)) {
      oldest = call ? std::min(oldest, call->root().start) : oldest;
    }
  }
  for (const std::unique_ptr<Step>& step : tentative_) {
    oldest = std::min(oldest, step->root().start);
  }
  for (const auto& [id, step] : open_) {
    oldest = std::min(oldest, step->root().start);
  }
  return oldest;
}

void Assembler::forget_names(Nanos now) {
  const Nanos oldest = std::min({now, oldest_unheld(), pending_.oldest_start()});
  if (std::exchange(names_forgotten_up_to_, oldest) != oldest) {
    // Threads' clocks may disagree a little, and a name in use must never go.
    names_.forget_unused_since(oldest - kMillisecond);
  }
}

PhaseTimes Assembler::after_last_step(Nanos now) const {
  if (automatic_ == nullptr || automatic_->begin.origin != Origin::Train) {
    return after_last_step_;
  }
  return PhaseClock(automatic_->phases).mark(now).times;
}

void Assembler::release_all_held() {
  for (auto& [number, loop] : loops_) {
    release_held(loop);
  }
  release_tentative();
  while (!pauses_.empty()) {
    end_pause(pauses_.begin()->first, false);
  }
}

void Assembler::release_ended() {
  release_all_held();
  pending_.release(INT64_MAX, oldest_unheld());
}

void Assembler::finish(Nanos now) {
  if (automatic_ != nullptr && !automatic_->outcome.failure) {
    after_last_step_ = after_last_step(now);
  }
  release_all_held();
  // A job may build an optimizer, run its model in some way that shows no steps, and never train.
  if (automatic_ != nullptr && automatic_->begin.first && !automatic_->outcome.failure &&
      automatic_->begin.loop == 0 && (!trains_ || (!infers_ && automatic_->ran_a_model()))) {
    become_window(*automatic_);
  }
  while (!open_.empty()) {
    std::unique_ptr<Step> step = close(*open_.begin()->second, nullptr, now);
    // What follows the last optimizer step is no step, unless the job died in it.
    if (step->begin.origin == Origin::Window || step->outcome.failure || step->threads.yield) {
      pass_on(std::move(step));
    } else if (step->begin.origin == Origin::Marked && !step->only_fetched()) {
      losses_.add("steps", "still_open");
    }
  }
  automatic_ = nullptr;
  loops_.clear();
  pending_.release(INT64_MAX, INT64_MAX);
}

Step Assembler::copy_of_stuck(const Step& step, Nanos now) const {
  Step copy = step;
  copy.outcome.stall = {.open_ranges = ranges_.cut_copy(step, copy, now)};
  end_at(copy, now);
  return copy;
}

}  // namespace otelprof
