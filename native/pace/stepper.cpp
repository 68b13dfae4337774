#include "pace/stepper.h"

#include <pthread.h>

#include <algorithm>
#include <utility>

#include "record/recorder.h"

namespace otelprof {
namespace {

constexpr size_t kMaxGroup = 64;
// A job may start to open ranges in its backward passes at any time.
constexpr int64_t kBackwardCheckStride = 32;

bool contains(const std::vector<uint64_t>& values, uint64_t value) {
  return std::ranges::find(values, value) != values.end();
}

bool was_followed(uint64_t optimizer, const std::vector<uint64_t>& group) {
  return contains(group, optimizer) && group.back() != optimizer;
}

}  // namespace

Stepper::Stepper(Planner& planner, Observe observe, Edge edge)
    : planner_(planner), observe_(std::move(observe)), edge_(std::move(edge)) {}

void Stepper::start() {
  const std::scoped_lock lock(mutex_);
  begin_automatic({.origin = Origin::Train, .first = true}, 0);
}

void Stepper::stop() {
  const std::scoped_lock lock(mutex_);
  stopped_ = true;
  observe_(kOtelprofObserveNothing);
}

void Stepper::share_position(std::shared_ptr<Channel> channel) {
  const std::scoped_lock lock(mutex_);
  position_.share_through(std::move(channel));
}

void Stepper::phase_changed(Phase phase, bool begins) {
  const std::scoped_lock lock(mutex_);
  position_.in_phase(phase, begins);
}

void Stepper::note_newest_step() {
  if (!open_.empty()) {
    position_.at_step(open_.rbegin()->second.name, open_.rbegin()->second.number);
  }
}

void Stepper::optimizer_built() {
  const std::scoped_lock lock(mutex_);
  if (mode_ == Origin::Window) {
    begin_automatic({.origin = Origin::Train, .first = true}, 0);
  }
  position_.trains();
  Recorder::emit(OptimizerBuilt{});
}

void Stepper::optimizer_range_began() {
  const std::scoped_lock lock(mutex_);
  ++optimizer_depth_;
}

// The hook runs inside the optimizer's range, and only if the step did not raise. So the hook says
// that a step ends, and the range's end says when. A compiled optimizer has the hook alone.
void Stepper::optimizer_stepped(uint64_t optimizer) {
  const std::scoped_lock lock(mutex_);
  end_training_step(optimizer);
}

void Stepper::optimizer_range_ended() {
  const std::scoped_lock lock(mutex_);
  optimizer_depth_ = std::max(optimizer_depth_ - 1, 0);
  if (stepped_) {
    end_training_step(*stepped_);
  }
}

void Stepper::backward_began() {
  const std::scoped_lock lock(mutex_);
  ++backward_depth_;
  backward_since_edge_ = true;
  apply_level();
}

void Stepper::range_began_in_backward() {
  const std::scoped_lock lock(mutex_);
  backward_has_ranges_ = true;
}

void Stepper::backward_ended() {
  const std::scoped_lock lock(mutex_);
  backward_depth_ = std::max(backward_depth_ - 1, 0);
  edge_(0, 0);
  apply_level();
  if (stepped_) {
    end_training_step(*stepped_);
  }
}

void Stepper::scaler_updated() {
  const std::scoped_lock lock(mutex_);
  if (backward_since_edge_) {
    end_training_step(0);
  }
}

void Stepper::end_training_step(uint64_t optimizer) {
  if (optimizer_depth_ > 0 || backward_depth_ > 0) {
    stepped_ = optimizer;
    return;
  }
  stepped_.reset();
  if (mode_ == Origin::Marked) {
    return;
  }
  const bool extends = extends_last_step(optimizer);
  backward_since_edge_ = false;
  if (!extends) {
    previous_group_.swap(group_);
    group_.clear();
  }
  group_.push_back(optimizer);
  begin_automatic({.origin = Origin::Train,
                   .provisional = was_followed(optimizer, previous_group_),
                   .extends_previous = extends},
                  extends ? 0 : 1);
}

bool Stepper::extends_last_step(uint64_t optimizer) const {
  return !backward_since_edge_ && !group_.empty() && group_.size() < kMaxGroup &&
         !contains(group_, optimizer);
}

Plan Stepper::training_plan(int64_t advance) {
  const int64_t ordinal = training_.ordinal + advance;
  if (!planned_ || planned_->first != ordinal) {
    planned_ = {ordinal, planner_.plan("train", Origin::Train, ordinal, training_.number + advance)};
  }
  return planned_->second;
}

std::optional<Level> Stepper::coming_level() {
  const std::scoped_lock lock(mutex_);
  if (backward_depth_ > 0) {
    return std::nullopt;
  }
  if (stepped_ && optimizer_depth_ == 1 && mode_ != Origin::Marked) {
    const bool extends = extends_last_step(*stepped_);
    if (!was_followed(*stepped_, extends ? previous_group_ : group_)) {
      return training_plan(extends ? 0 : 1).level;
    }
  }
  return level_;
}

void Stepper::cut_window(StepId open, bool had_work) {
  const std::scoped_lock lock(mutex_);
  if (open == automatic_) {
    begin_automatic({.origin = Origin::Window}, had_work ? 1 : 0);
  }
}

void Stepper::begin_automatic(StepBegin begin, int64_t advance) {
  mode_ = begin.origin;
  const std::string_view name = mode_ == Origin::Train ? "train" : "window";
  Counter& counter = mode_ == Origin::Train ? training_ : windows_;
  counter.ordinal += advance;
  counter.number += advance;
  if (begin.provisional) {
    // What follows most likely belongs to the step before, so it keeps that level.
    begin.plan.level = automatic_level_;
  } else {
    begin.plan = mode_ == Origin::Train ? training_plan(0)
                                        : planner_.plan(name, mode_, counter.ordinal, counter.number);
  }
  automatic_level_ = begin.plan.level;
  edge_(automatic_, last_id_ + 1);
  close(automatic_);
  automatic_ = open(begin, name, name, counter);
}

StepId Stepper::begin_marked(std::string_view name, const SpanContext& parent) {
  const std::scoped_lock lock(mutex_);
  if (std::exchange(mode_, Origin::Marked) != Origin::Marked) {
    Recorder::emit(StepEnd{automatic_});
    close(std::exchange(automatic_, 0));
  }
  if (open_.size() >= kMaxOpenSteps) {
    ++refused_;
    return 0;
  }
  auto& [label, counter] = entry_for(marked_counters_, name);
  const Plan plan = planner_.plan(name, Origin::Marked, counter.ordinal, counter.number);
  edge_(0, last_id_ + 1);
  const StepId id = open({.plan = plan, .origin = Origin::Marked, .parent = parent}, name, label, counter);
  ++counter.ordinal;
  ++counter.number;
  return id;
}

void Stepper::end_marked(StepId id) {
  const std::scoped_lock lock(mutex_);
  edge_(id, 0);
  Recorder::emit(StepEnd{id});
  close(id);
  note_newest_step();
  position_.at_edge(!open_.empty());
  apply_level();
}

StepId Stepper::open(StepBegin begin, std::string_view name, std::string_view label, Counter& counter) {
  begin.id = ++last_id_;
  begin.number = counter.number;
  begin.python_thread = static_cast<uint64_t>(pthread_self());
  open_.emplace(begin.id, OpenStep{begin.plan.level, &counter, label, begin.number});
  note_newest_step();
  // A window is open even while the process is idle.
  position_.at_edge(begin.origin != Origin::Window);
  ++open_by_level_[index(begin.plan.level)];
  Recorder::emit(begin, name);
  apply_level();
  return begin.id;
}

void Stepper::close(StepId id) {
  if (const auto closed = open_.extract(id)) {
    --open_by_level_[index(closed.mapped().level)];
  }
}

void Stepper::apply_level() {
  size_t highest = open_by_level_.size() - 1;
  while (highest > 0 && open_by_level_[highest] == 0) {
    --highest;
  }
  level_ = static_cast<Level>(highest);
  const auto needed = level_ == Level::Steps && may_skip_backward()
                          ? kOtelprofObserveFailedAllocations
                          : static_cast<OtelprofObserve>(kOtelprofObserveUserRanges + highest);
  if (!stopped_ && std::exchange(observed_, needed) != needed) {
    observe_(needed);
  }
}

// Any callback at all makes each of autograd's nodes dearer, by 1 % of a launch-bound step. So
// backward passes go unobserved, unless they have shown a user range, such as a collective's.
bool Stepper::may_skip_backward() const {
  if (backward_depth_ == 0 || backward_has_ranges_ || open_.size() != 1) {
    return false;
  }
  const int64_t ordinal = open_.begin()->second.counter->ordinal;
  return ordinal > Planner::kEarlySteps && ordinal % kBackwardCheckStride != 0;
}

void Stepper::set_number(StepId marked, int64_t number) {
  const std::scoped_lock lock(mutex_);
  const auto step = open_.find(marked != 0 ? marked : automatic_);
  if (step != open_.end()) {
    // A marked step's counter already stands at the next step.
    step->second.counter->number = number + (marked != 0 ? 1 : 0);
    step->second.number = number;
    note_newest_step();
    Recorder::emit(StepNumber{step->first, number});
  }
}

void Stepper::set_level(StepId id, Level level) {
  const std::scoped_lock lock(mutex_);
  if (const auto step = open_.find(id); step != open_.end()) {
    --open_by_level_[index(std::exchange(step->second.level, level))];
    ++open_by_level_[index(level)];
    apply_level();
  }
}

int64_t Stepper::training_number() {
  const std::scoped_lock lock(mutex_);
  return training_.number;
}

uint64_t Stepper::take_refused() {
  const std::scoped_lock lock(mutex_);
  return std::exchange(refused_, 0);
}

StepId Stepper::automatic_step() {
  const std::scoped_lock lock(mutex_);
  return automatic_;
}

}  // namespace otelprof
