// The part of the assembler that opens, closes, merges and passes on steps.
#include <algorithm>
#include <span>
#include <utility>

#include "assemble/assembler.h"

namespace otelprof {
namespace {

// How long a training step is held back, in case another optimizer extends it.
constexpr Nanos kHold = 150 * kMillisecond;
constexpr Nanos kProvisionalHold = 10 * kSecond;

// A job that has an optimizer may evaluate for long before it trains. One that has none most likely serves.
struct Patience {
  size_t steps;
  Nanos time;
};
constexpr Patience kWithOptimizer{512, 60 * kSecond};
constexpr Patience kWithoutOptimizer{32, 3 * kSecond};

// Which phase has the time between a step's last marked phase and its end.
Phase rest_of(const Step& step) {
  if (!step.phases.saw_backward()) {
    return step.begin.origin == Origin::Train ? Phase::Other : Phase::Forward;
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

// A process that never trained has no `train` steps, so its start-up is reported as window 0.
void become_window(Step& step) {
  step.begin.origin = Origin::Window;
  step.name = Name("window");
}

}  // namespace

void Assembler::on(const Stamp& stamp, const StepBegin& begin) {
  Step& step = *(open_[begin.id] = std::make_unique<Step>(stamp, begin));
  if (begin.plan.level == Level::Deep) {
    step.recording.detail_limit = detail_limit_;
    step.memory.footprint.emplace();
  }
  step.recording.follows_deep_step = std::exchange(last_was_deep_, step.is_deep() && !begin.first);
  step.gpu.capture = capturing_ ? Capture::Whole : Capture::None;
  memory_.lifetimes().begin(step);
  if (begin.origin == Origin::Marked) {
    marked_.begin(step);
    note_marked_step(stamp, begin);
    infers_ = infers_ || (begin.found && (!begin.tentative || trusts_tentative_));
    note_activity(&step, stamp.time);
  } else {
    switch_automatic(step);
  }
  if (std::ranges::none_of(open_, [](const auto& open) { return open.second->is_deep(); })) {
    memory_.forget_unobserved();
  }
}

void Assembler::note_marked_step(const Stamp& stamp, const StepBegin& begin) {
  if (automatic_ != nullptr && trains_) {
    automatic_->progress.last_marked_step = stamp.time;
    // The marked step takes the ops of its thread.
    Recording& recording = automatic_->recording;
    recording.has_gaps = recording.has_gaps || (recording.records_ops && !begin.tentative &&
                                                automatic_->root().thread == stamp.thread);
  }
}

void Assembler::switch_automatic(Step& next) {
  const Nanos time = next.root().start;
  if (next.begin.follows_optimizer != 0) {
    drop_tentative_calls();
  }
  Step* last = std::exchange(automatic_, &next);
  if (last == nullptr) {
    return;
  }
  if (next.begin.origin == Origin::Window) {
    become_window(*last);
  }
  std::unique_ptr<Step> ended = close(*last, &next, time);
  if (next.begin.origin == Origin::Train) {
    trains_ = true;
    forward_passes_.job_trains();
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
    release_held();
    held_ = std::move(ended);
  } else if (held_) {
    held_->append(*ended);
  } else {
    // The step that this belongs to has been passed on already. Marking it `first` keeps it out of the
    // histogram and the baseline.
    ended->begin.first = ended->begin.remainder = true;
    --ended->begin.number;
    held_ = std::move(ended);
  }
  held_until_ = time + (next.begin.provisional || next.begin.may_be_extended ? kProvisionalHold : kHold);
  if (held_->begin.origin == Origin::Window) {
    release_held();
  }
}

std::unique_ptr<Step> Assembler::close(Step& step, Step* next, Nanos time) {
  ranges_.cut(step, next, time);
  if (step.begin.origin == Origin::Window && step.progress.first_work != 0 && !step.outcome.failure) {
    time = std::ranges::max(step.tree.nodes, {}, &Node::end).end;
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
  if (step == automatic_) {
    // The user marks steps from here on, so this automatic step is dropped.
    automatic_ = nullptr;
    release_held();
    ranges_.release_nodes(*ended);
  } else {
    note_activity(nullptr, stamp.time);
    note_marked_step(stamp, step->begin);
    if (end.is_dropped || (step->begin.tentative && has_run_backward_ && !trusts_tentative_)) {
      give_to_start_up(*ended);
    } else if (step->begin.tentative) {
      hold_tentative(std::move(ended));
    } else {
      pass_on(std::move(ended));
    }
  }
}

void Assembler::hold_tentative(std::unique_ptr<Step> step) {
  const bool has_failed = step->outcome.failure.has_value();
  tentative_.push_back(std::move(step));
  if (trusts_tentative_ || has_failed ||
      tentative_.size() >= (trains_ ? kWithOptimizer : kWithoutOptimizer).steps) {
    release_tentative();
  }
}

void Assembler::release_tentative() {
  for (std::unique_ptr<Step>& step : std::exchange(tentative_, {})) {
    trusts_tentative_ = true;
    infers_ = infers_ || step->begin.found;
    pass_on(std::move(step));
  }
}

void Assembler::drop_tentative_calls() {
  if (!std::exchange(has_run_backward_, true)) {
    for (const std::unique_ptr<Step>& step : std::exchange(tentative_, {})) {
      give_to_start_up(*step);
    }
  }
}

void Assembler::give_to_start_up(Step& call) {
  if (automatic_ == nullptr || !call.begin.tentative || !automatic_->recording.records_ops) {
    ranges_.release_nodes(call);
    return;
  }
  // Start-up has counted these itself.
  call.counts.no_grad_passes = call.counts.graphs = 0;
  automatic_->memory.live += call.memory.live;
  std::vector<Node>& nodes = automatic_->tree.nodes;
  const auto own = static_cast<NodeIndex>(nodes.size());
  NodeIndex around = own - 1;
  const auto holds_call = [&](const Node& node) {
    return node.thread == call.root().thread && !node.async && node.start <= call.root().start &&
           (node.end == 0 || node.end >= call.root().end);
  };
  while (around != kRoot && !holds_call(nodes[around])) {
    --around;
  }
  automatic_->adopt(call);
  for (Node& node : std::span(nodes).subspan(own)) {
    node.parent = node.parent != kRoot ? node.parent : around;
  }
}

std::unique_ptr<Step> Assembler::merge_tentative(std::unique_ptr<Step> last) {
  tentative_.push_back(std::move(last));
  std::unique_ptr<Step> first = std::move(tentative_.front());
  for (size_t at = 1; at < tentative_.size(); ++at) {
    first->append(*tentative_[at]);
  }
  tentative_.clear();
  return first;
}

void Assembler::release_held() {
  if (held_) {
    pass_on(std::move(held_));
  }
}

void Assembler::pass_on(std::unique_ptr<Step> step) {
  const Nanos now = step->root().end;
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
  // An optimizer that is under way may yet extend the last step.
  const bool stepping = automatic_ != nullptr && !automatic_->phases.saw_backward() &&
                        now < held_until_ + kProvisionalHold && automatic_->phases.inside(Phase::Optimizer);
  if (now >= held_until_ && !stepping) {
    release_held();
  }
  if (!tentative_.empty() &&
      now - tentative_.front()->root().end >= (trains_ ? kWithOptimizer : kWithoutOptimizer).time) {
    release_tentative();
  }
  pending_.release(now, oldest_unheld());
  if (names_.crowded()) {
    forget_names(now);
  }
}

Nanos Assembler::oldest_unheld() const {
  Nanos oldest = held_ ? held_->root().start : INT64_MAX;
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

void Assembler::release_ended() {
  release_held();
  release_tentative();
  pending_.release(INT64_MAX, oldest_unheld());
}

void Assembler::finish(Nanos now) {
  if (automatic_ != nullptr && !automatic_->outcome.failure) {
    after_last_step_ = after_last_step(now);
  }
  release_held();
  release_tentative();
  // A job may build an optimizer, run its model in some way that shows no steps, and never train.
  if (automatic_ != nullptr && automatic_->begin.first && !automatic_->outcome.failure &&
      (!trains_ || (!infers_ && automatic_->ran_a_model()))) {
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
  pending_.release(INT64_MAX, INT64_MAX);
}

Step Assembler::copy_of_stuck(const Step& step, Nanos now) const {
  Step copy = step;
  copy.outcome.stall = {.open_ranges = ranges_.cut_copy(step, copy, now)};
  end_at(copy, now);
  return copy;
}

}  // namespace otelprof
