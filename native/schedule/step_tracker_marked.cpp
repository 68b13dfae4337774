// The part of the tracker for steps that are calls: those that the user marks, and those that otelprof finds.
#include <pthread.h>

#include <ranges>
#include <utility>

#include "model/step_ranges.h"
#include "record/recorder.h"
#include "schedule/step_tracker.h"

namespace otelprof {
namespace {

// A call of a model that comes later than this after a fetch is not taken to be for that batch.
constexpr Nanos kLongestPreparation = kSecond;

// The step that has handed work to this thread. A later session may have a step with the same id.
constinit thread_local std::pair<const StepTracker*, StepId> joined{nullptr, 0};

}  // namespace

StepId StepTracker::begin_marked(std::string_view name, const SpanContext& parent, bool nested) {
  const std::scoped_lock lock(mutex_);
  return open_marked(name, {.nested = nested, .parent = parent});
}

// A call with gradients is most likely training, unless the job has yet to show any sign of that.
StepId StepTracker::begin_found(std::string_view name, const SpanContext& parent, const ModelCall& call) {
  const std::scoped_lock lock(mutex_);
  ThreadState& thread = threads_.own();
  if (may_serve_after_training(thread, call)) {
    return open_marked(name, {.found = true, .tentative = true, .follows_training = true, .parent = parent});
  }
  if (trains_here() || captured_here() != nullptr ||
      (call.with_grad && (has_run_backward_ || (has_optimizer_ && call.training)))) {
    drop_fetching();
    return 0;
  }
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
    device_.on_boundary(loops_.front().step, 0);
  }
  if (!thread.found_was_tentative && mode_ == Origin::Train && !has_optimizer_) {
    // Start-up is over, and becomes window 0.
    begin_automatic(loops_.front(), {.origin = Origin::Window}, 1);
  }
  return open_marked(name, {.found = true, .tentative = thread.found_was_tentative, .parent = parent});
}

bool StepTracker::may_serve_after_training(const ThreadState& thread, const ModelCall& call) {
  return thread.role == Role::Trains && !call.with_grad && !call.training && thread.pause.may_be_serving() &&
         !thread.optimizer_range && !thread.in_backward && captured_here() == nullptr && running_here() == 0;
}

void StepTracker::in_marked_block(bool begins) {
  const std::scoped_lock lock(mutex_);
  threads_.own().pause.in_marked_block(begins);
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
    // The step is not running until a model is called.
    open_.at(id).thread = 0;
    thread.fetching = id;
  }
}

void StepTracker::loader_ended() {
  const std::scoped_lock lock(mutex_);
  threads_.own().pause.set_fetching(false);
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

bool StepTracker::may_begin_step(const ModelCall& call, uint32_t calls) {
  const std::scoped_lock lock(mutex_);
  ThreadState& thread = threads_.own();
  if (running_here() != 0) {
    return false;
  }
  thread.pause.add_calls(call.with_grad ? 0 : calls);
  return !trains_here() || may_serve_after_training(thread, call);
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
  if (!begin.found && !(threads_.another_prepares() && name != "train")) {
    if (loops_.front().thread == 0) {
      drop_automatic(loops_.front());
    } else if (Loop* loop = name == "train" ? own_loop() : nullptr) {
      drop_automatic(*loop);
    }
  }
  if (open_.size() >= kMaxOpenSteps) {
    ++refused_;
    return 0;
  }
  auto& [label, counter] = entry_for(marked_counters_, name);
  begin.origin = Origin::Marked;
  begin.number = counter.number;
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

}  // namespace otelprof
