#include "schedule/step_tracker.h"

#include <pthread.h>

#include <algorithm>
#include <ranges>
#include <utility>

#include "model/step_ranges.h"
#include "record/recorder.h"

namespace otelprof {
namespace {

// A call of a model that comes later than this after a fetch is not taken to be for that batch.
constexpr Nanos kLongestPreparation = kSecond;

// The step that has handed work to this thread. A later session may have a step with the same id.
constinit thread_local std::pair<const StepTracker*, StepId> joined{nullptr, 0};

}  // namespace

StepTracker::StepTracker(Planner& planner, Levels::Observe observe, std::function<void(bool)> set_lean,
                         DeviceHooks device)
    : planner_(planner),
      levels_(std::move(observe), device.on_level),
      set_lean_(std::move(set_lean)),
      device_(std::move(device)) {}

void StepTracker::start() {
  const std::scoped_lock lock(mutex_);
  begin_automatic({.origin = Origin::Train, .first = true}, 0);
}

void StepTracker::stop() {
  const std::scoped_lock lock(mutex_);
  levels_.stop();
}

void StepTracker::share_position(std::shared_ptr<Channel> channel) {
  const std::scoped_lock lock(mutex_);
  position_.share_through(std::move(channel));
}

void StepTracker::phase_changed(Phase phase, bool begins) {
  const std::scoped_lock lock(mutex_);
  position_.in_phase(phase, begins);
  if (phase == Phase::Data) {
    boundaries_.batch_began();
    threads_.own().fetched_at = begins || !has_found_steps_ ? 0 : monotonic_now();
  }
  // An optimizer's step has an edge of its own, and `zero_grad` needs none.
  if (phase == Phase::Collective ? begins : phase != Phase::Optimizer) {
    device_.on_edge(phase == Phase::Collective ? Edge::CollectiveLaunched : Edge::PhaseChanges);
  }
}

void StepTracker::reached(Edge edge) {
  const std::scoped_lock lock(mutex_);
  has_other_ranks_ = has_other_ranks_ || edge == Edge::CallEnds;
  device_.on_edge(edge);
}

void StepTracker::model_called(bool is_step) {
  const std::scoped_lock lock(mutex_);
  position_.model_called();
  device_.on_edge(is_step ? Edge::ModelIsStep : Edge::ModelCalled);
}

void StepTracker::begin_graph() {
  const std::scoped_lock lock(mutex_);
  captured_ = Graph{};
  capturing_thread_ = calling_thread();
}

StepTracker::Graph StepTracker::end_graph() {
  const std::scoped_lock lock(mutex_);
  capturing_thread_ = 0;
  return std::exchange(captured_, std::nullopt).value_or(Graph{});
}

void StepTracker::replay_graph(bool has_backward) {
  const std::scoped_lock lock(mutex_);
  device_.on_edge(Edge::ModelIsStep);
  if (has_backward) {
    has_run_backward_ = true;
    marks_its_training();
    boundaries_.batch_began();
    boundaries_.backward_began();
  }
}

void StepTracker::wait_for_task(bool waits) {
  const std::scoped_lock lock(mutex_);
  position_.wait_for_task(waits);
}

void StepTracker::note_newest_step() {
  if (open_.size() > (only_waits_for_ops() ? 1 : 0)) {
    position_.at_step(open_.rbegin()->second.name, open_.rbegin()->second.number);
  }
}

void StepTracker::optimizer_built(bool is_done) {
  const std::scoped_lock lock(mutex_);
  if (is_done) {
    boundaries_.optimizer_built();
  }
  has_optimizer_ = true;
  drop_fetching();
  threads_.become(Role::Prepares);
  if (mode_ == Origin::Window) {
    begin_automatic({.origin = Origin::Train, .first = true}, 0);
  }
  position_.trains();
  Recorder::emit(OptimizerBuilt{});
}

void StepTracker::optimizer_range_began() {
  const std::scoped_lock lock(mutex_);
  position_.in_phase(Phase::Optimizer, true);
  if (optimizer_depth_++ == 0) {
    device_.on_edge(Edge::PhaseChanges);
  }
}

// The hook runs inside the optimizer's range, and only if the step did not raise. So the hook says
// that a step ends, and the range's end says when. A compiled optimizer has the hook alone.
void StepTracker::optimizer_stepped(uint64_t optimizer) {
  const std::scoped_lock lock(mutex_);
  end_training_step(optimizer);
}

void StepTracker::optimizer_range_ended() {
  const std::scoped_lock lock(mutex_);
  position_.in_phase(Phase::Optimizer, false);
  optimizer_depth_ = std::max(optimizer_depth_ - 1, 0);
  if (stepped_) {
    end_training_step(*stepped_);
  }
}

void StepTracker::backward_began(bool is_lean) {
  const std::scoped_lock lock(mutex_);
  position_.in_phase(Phase::Backward, true);
  if (captured_ && capturing_thread_ == calling_thread()) {
    captured_->has_backward = true;
  }
  if (!std::exchange(has_run_backward_, true)) {
    drop_fetching();
    has_found_steps_ = has_sure_steps_;
  }
  if (backward_depth_++ == 0) {
    // A step that was marked elsewhere has ended start-up, and training begins only now.
    if (!marks_its_training() && mode_ == Origin::Marked && has_optimizer_) {
      begin_automatic({.origin = Origin::Train, .first = true}, 0);
      Recorder::emit(OptimizerBuilt{});
    }
    // The wait for other ranks at the end of a pass is no optional figure.
    backward_is_lean_ = is_lean && !has_other_ranks_;
    device_.on_edge(backward_is_lean_ ? Edge::Skipped : Edge::BackwardBegins);
  }
  boundaries_.backward_began();
}

void StepTracker::backward_ended() {
  const std::scoped_lock lock(mutex_);
  position_.in_phase(Phase::Backward, false);
  backward_depth_ = std::max(backward_depth_ - 1, 0);
  if (backward_depth_ == 0 && !backward_is_lean_) {
    device_.on_edge(Edge::BackwardEnds);
  }
  if (stepped_) {
    boundaries_.batch_began();
    end_training_step(*stepped_);
  } else if (backward_depth_ == 0 && std::exchange(optimises_input_, false)) {
    sure_training_ = sure_training_.value_or(training_);
    begin_automatic({.origin = Origin::Train, .tentative = true}, 1);
  }
}

// The stages of a pipeline take such gradients too, many times a step.
void StepTracker::optimises_input() {
  const std::scoped_lock lock(mutex_);
  optimises_input_ = threads_.own().role == Role::Prepares && mode_ == Origin::Train && !has_other_ranks_ &&
                     optimizer_depth_ == 0 && !captured_;
}

void StepTracker::scaler_updated() {
  const std::scoped_lock lock(mutex_);
  if (boundaries_.saw_backward()) {
    boundaries_.batch_began();
    end_training_step(0);
    boundaries_.batch_began();
  }
}

void StepTracker::end_training_step(uint64_t optimizer) {
  if (optimizer_depth_ > 0 || backward_depth_ > 0) {
    stepped_ = optimizer;
    return;
  }
  stepped_.reset();
  if (captured_ && capturing_thread_ == calling_thread()) {
    captured_->optimizer = optimizer != 0 ? optimizer : captured_->optimizer;
    return;
  }
  has_optimizer_ = true;
  threads_.become(Role::Trains);
  training_ = std::exchange(sure_training_, std::nullopt).value_or(training_);
  const auto [extends, provisional, may_be_extended, bit] = boundaries_.optimizer_stepped(optimizer);
  if (!marks_its_training()) {
    automatic_thread_ = calling_thread();
    begin_automatic({.origin = Origin::Train,
                     .provisional = provisional,
                     .may_be_extended = may_be_extended,
                     .extends_previous = extends,
                     .follows_optimizer = bit},
                    extends ? 0 : 1);
  }
}

// Asked as the thread trains. Once it has done so inside a marked step, the user's steps replace ours.
bool StepTracker::marks_its_training() {
  if (running_here() != 0) {
    threads_.own().marks_training = true;
    if (automatic_thread_ == calling_thread()) {
      drop_automatic();
    }
  }
  return threads_.own().marks_training;
}

void StepTracker::drop_automatic() {
  if (std::exchange(mode_, Origin::Marked) != Origin::Marked) {
    device_.on_boundary(automatic_, 0);
    Recorder::emit(StepEnd{automatic_});
    close(std::exchange(automatic_, 0));
    automatic_thread_ = 0;
    apply_level();
  }
}

// The automatic step is open only to catch ops outside the other steps.
bool StepTracker::only_waits_for_ops() const {
  return has_found_steps_ && automatic_ != 0 && (mode_ == Origin::Window || !has_optimizer_);
}

void StepTracker::note_boundary() {
  // A window is open even while the process is idle.
  position_.at_boundary(open_.size() > (mode_ == Origin::Window || only_waits_for_ops() ? 1 : 0));
}

Plan StepTracker::training_plan() {
  if (!planned_ || planned_->first != training_.ordinal) {
    planned_ = {training_.ordinal,
                planner_.plan("train", Origin::Train, training_.ordinal, training_.number)};
  }
  return planned_->second;
}

void StepTracker::cut_window(StepId open, bool had_work) {
  const std::scoped_lock lock(mutex_);
  if (open == automatic_) {
    begin_automatic({.origin = Origin::Window}, had_work ? 1 : 0);
  }
}

void StepTracker::begin_automatic(StepBegin begin, int64_t advance) {
  mode_ = begin.origin;
  const std::string_view name = mode_ == Origin::Train ? "train" : "window";
  Counter& counter = mode_ == Origin::Train ? training_ : windows_;
  counter.ordinal += advance;
  counter.number += advance;
  if (begin.provisional) {
    // What follows most likely belongs to the step before, so it keeps that level.
    begin.plan.level = automatic_level_;
  } else {
    begin.plan = mode_ == Origin::Train ? training_plan()
                                        : planner_.plan(name, mode_, counter.ordinal, counter.number);
  }
  automatic_level_ = begin.plan.level;
  if (mode_ != Origin::Window || !has_found_steps_) {
    device_.on_boundary(automatic_, last_id_ + 1);
  }
  const bool was_requested = levels_.is_requested();
  close(automatic_);
  automatic_ = last_id_ + 1;
  open(begin, name, name, counter, begin.provisional && was_requested);
}

StepId StepTracker::begin_marked(std::string_view name, const SpanContext& parent, bool nested) {
  const std::scoped_lock lock(mutex_);
  return open_marked(name, {.nested = nested, .parent = parent});
}

// A call with gradients is most likely training, unless the job has yet to show any sign of that.
StepId StepTracker::begin_found(std::string_view name, const SpanContext& parent, const ModelCall& call) {
  const std::scoped_lock lock(mutex_);
  if (trains_here() || capturing_thread_ == calling_thread() ||
      (call.with_grad && (has_run_backward_ || (has_optimizer_ && call.training)))) {
    drop_fetching();
    return 0;
  }
  ThreadState& thread = threads_.own();
  if (const auto fetched = open_.find(thread.fetching);
      fetched != open_.end() && !parent.trace && name == thread.found_name &&
      monotonic_now() - thread.fetched_at < kLongestPreparation) {
    fetched->second.thread = calling_thread();
    return std::exchange(thread.fetching, 0);
  }
  thread.found_name = parent.trace ? "" : name;
  thread.found_was_tentative = call.with_grad || thread.role == Role::Prepares;
  has_sure_steps_ = has_sure_steps_ || !thread.found_was_tentative;
  if (!std::exchange(has_found_steps_, true) && only_waits_for_ops()) {
    // The device's time is not divided between steps that overlap, so windows give way.
    device_.on_boundary(automatic_, 0);
  }
  return open_marked(name, {.found = true, .tentative = thread.found_was_tentative, .parent = parent});
}

void StepTracker::fetch_begins() {
  const std::scoped_lock lock(mutex_);
  ThreadState& thread = threads_.own();
  if (thread.found_name.empty() || trains_here() || running_here() != 0 ||
      (thread.found_was_tentative && has_run_backward_)) {
    return;
  }
  const StepId id = open_marked(thread.found_name,
                                {.found = true, .tentative = thread.found_was_tentative, .fetches = true});
  if (id != 0) {
    // It is not running until a model is called.
    open_.at(id).thread = 0;
    thread.fetching = id;
  }
}

void StepTracker::loader_dropped() {
  const std::scoped_lock lock(mutex_);
  drop_fetching();
}

void StepTracker::drop_fetching() {
  if (const auto step = open_.find(std::exchange(threads_.own().fetching, 0)); step != open_.end()) {
    Counter& counter = *step->second.counter;
    // Its number is free again, unless another thread has taken a later one.
    if (counter.number == step->second.number + 1) {
      counter = {counter.ordinal - 1, counter.number - 1};
    }
    close_marked(step->first, true);
  }
}

void StepTracker::take_turn(StepId id, Turn turn) {
  const std::scoped_lock lock(mutex_);
  const auto step = open_.find(id);
  const bool is_helper = turn == Turn::Joins || turn == Turn::Leaves;
  if (is_helper) {
    joined = {this, turn == Turn::Joins ? id : 0};
  }
  // Under gevent, the thread that is handed work is the step's own.
  if (step == open_.end() || (is_helper && step->second.thread == calling_thread())) {
    return;
  }
  if (!is_helper) {
    step->second.thread = turn == Turn::Resumes ? calling_thread() : 0;
  }
  Recorder::emit(StepSwitch{id, turn, static_cast<uint64_t>(pthread_self())});
}

bool StepTracker::is_open(StepId id) {
  const std::scoped_lock lock(mutex_);
  return open_.contains(id);
}

StepId StepTracker::running_step() {
  const std::scoped_lock lock(mutex_);
  return running_here();
}

StepId StepTracker::running_here() const {
  for (const auto& [id, step] : std::views::reverse(open_)) {
    if (step.thread == calling_thread()) {
      return id;
    }
  }
  return joined.first == this && open_.contains(joined.second) ? joined.second : 0;
}

bool StepTracker::thread_trains() {
  const std::scoped_lock lock(mutex_);
  return trains_here();
}

bool StepTracker::is_outside_steps() {
  const std::scoped_lock lock(mutex_);
  return !trains_here() && running_here() == 0;
}

bool StepTracker::trains_here() {
  const Role role = threads_.own().role;
  return role == Role::Trains || (role == Role::Prepares && has_run_backward_);
}

void StepTracker::end_marked(StepId id) {
  const std::scoped_lock lock(mutex_);
  close_marked(id);
}

void StepTracker::step_range_began(uint64_t token) {
  const std::scoped_lock lock(mutex_);
  if (ThreadState& thread = threads_.own(); thread.range_step == 0) {
    thread.range_step = open_marked(kIterationName, {.nested = running_here() != 0});
    thread.range_token = token;
  }
}

void StepTracker::step_range_ended(uint64_t token) {
  const std::scoped_lock lock(mutex_);
  for (auto& [number, thread] : threads_.all) {
    if (thread.range_step != 0 && thread.range_token == token) {
      close_marked(std::exchange(thread.range_step, 0));
      return;
    }
  }
}

StepId StepTracker::open_marked(std::string_view name, StepBegin begin) {
  drop_fetching();
  // Training that is under way goes on beside the user's steps, unless they turn out to hold it.
  if (!begin.found && !(threads_.another_prepares() && name != "train") &&
      (automatic_thread_ == 0 || (name == "train" && automatic_thread_ == calling_thread()))) {
    drop_automatic();
  }
  if (open_.size() >= kMaxOpenSteps) {
    ++refused_;
    return 0;
  }
  auto& [label, counter] = entry_for(marked_counters_, name);
  begin.origin = Origin::Marked;
  begin.plan = planner_.plan(name, Origin::Marked, counter.ordinal, counter.number);
  device_.on_boundary(0, last_id_ + 1);
  const StepId id = open(begin, name, label, counter);
  ++counter.ordinal;
  ++counter.number;
  return id;
}

void StepTracker::close_marked(StepId id, bool is_dropped) {
  // The watchdog may have ended it.
  if (!open_.contains(id)) {
    return;
  }
  device_.on_boundary(id, 0);
  Recorder::emit(StepEnd{id, is_dropped});
  close(id);
  note_newest_step();
  note_boundary();
  apply_level();
}

StepId StepTracker::open(StepBegin begin, std::string_view name, std::string_view label, Counter& counter,
                         bool requested) {
  requested = requested || begin.plan.keep == Keep::Requested;
  begin.id = ++last_id_;
  steps_begun_ += begin.extends_previous ? 0 : 1;
  if (!begin.provisional && begin.origin != Origin::Window) {
    set_lean_(begin.plan.is_lean);
  }
  begin.number = counter.number;
  begin.python_thread = static_cast<uint64_t>(pthread_self());
  open_.emplace(begin.id, OpenStep{begin.plan.level, &counter, label, begin.number, requested,
                                   begin.origin == Origin::Marked ? calling_thread() : 0});
  if (begin.origin != Origin::Window || !has_found_steps_) {
    note_newest_step();
    note_boundary();
  }
  levels_.count(begin.plan.level, requested, 1);
  Recorder::emit(begin, name);
  apply_level();
  return begin.id;
}

void StepTracker::close(StepId id) {
  if (const auto closed = open_.extract(id)) {
    levels_.count(closed.mapped().level, closed.mapped().requested, -1);
  }
}

void StepTracker::apply_level() {
  // Otherwise every request would pay for the window's level.
  const auto window = open_.size() > 1 && only_waits_for_ops() ? open_.find(automatic_) : open_.end();
  levels_.apply(window != open_.end() ? std::optional(window->second.level) : std::nullopt);
}

void StepTracker::set_number(StepId marked, int64_t number, bool from_trainer) {
  const std::scoped_lock lock(mutex_);
  user_numbers_steps_ = user_numbers_steps_ || !from_trainer;
  if (from_trainer && user_numbers_steps_) {
    return;
  }
  const auto step = open_.find(marked != 0 ? marked : automatic_);
  if (step != open_.end()) {
    // A marked step's counter already stands at the next step.
    step->second.counter->number = number + (marked != 0 ? 1 : 0);
    step->second.number = number;
    note_newest_step();
    Recorder::emit(StepNumber{step->first, number});
  }
}

void StepTracker::set_level(StepId id, Level level) {
  const std::scoped_lock lock(mutex_);
  if (const auto step = open_.find(id); step != open_.end()) {
    levels_.count(std::exchange(step->second.level, level), false, -1);
    levels_.count(level, false, 1);
    apply_level();
  }
}

int64_t StepTracker::training_number() {
  const std::scoped_lock lock(mutex_);
  return training_.number;
}

uint64_t StepTracker::steps_begun() {
  const std::scoped_lock lock(mutex_);
  return steps_begun_;
}

bool StepTracker::expects_optimizer_after(uint64_t optimizer) {
  const std::scoped_lock lock(mutex_);
  return boundaries_.predict(optimizer).provisional;
}

std::optional<int64_t> StepTracker::completed_steps() {
  const std::scoped_lock lock(mutex_);
  return boundaries_.completed_steps();
}

uint64_t StepTracker::take_refused() {
  const std::scoped_lock lock(mutex_);
  return std::exchange(refused_, 0);
}

StepId StepTracker::automatic_step() {
  const std::scoped_lock lock(mutex_);
  return automatic_;
}

}  // namespace otelprof
