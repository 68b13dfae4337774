#include "assemble/assembler.h"

#include <algorithm>
#include <utility>

#include "assemble/device.h"
#include "base/utf8.h"

namespace otelprof {
namespace {

constexpr size_t kMaxWorkUnits = 16;
// How long a training step is held back, in case another optimizer extends it.
constexpr Nanos kHold = 150 * kMillisecond;
constexpr Nanos kProvisionalHold = 10 * kSecond;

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

Assembler::Assembler(const Capacity& capacity, Losses& losses, std::function<void(Step&)> on_finished)
    : losses_(losses),
      detail_limit_(capacity.detail_bytes),
      names_(capacity.names, losses),
      ranges_(capacity, losses),
      memory_(losses),
      details_(memory_, losses),
      pending_(names_, ranges_, losses, std::move(on_finished)) {}

Step* Assembler::find(StepId id) {
  const auto found = open_.find(id);
  return found != open_.end() ? found->second.get() : nullptr;
}

Step* Assembler::step_of(ThreadId thread) {
  return automatic_ != nullptr ? automatic_ : marked_step_of(thread);
}

Step* Assembler::marked_step_of(ThreadId thread) {
  if (const auto marked = marked_.find(thread); marked != marked_.end()) {
    return marked->second.empty() ? nullptr : marked->second.back();
  }
  // A thread that marks no steps belongs to the only open step, or to the only one in a backward pass.
  Step* owner = nullptr;
  for (const auto& [id, step] : open_) {
    if (open_.size() == 1 || step->phases.inside(Phase::Backward)) {
      if (owner != nullptr) {
        return nullptr;
      }
      owner = step.get();
    }
  }
  return owner;
}

Ranges::Place Assembler::place_of(const Stamp& stamp, uint64_t token) {
  Step* step = step_of(stamp.thread);
  const Ranges::Place place = ranges_.innermost(stamp.thread, token);
  return place.step == step ? place : Ranges::Place{.step = step};
}

void Assembler::note_activity(Step* step, Nanos time) {
  last_activity_ = time;
  if (step != nullptr) {
    step->progress.last_activity = time;
  }
}

void Assembler::on(const Stamp& stamp, const RangeBegin& range) {
  Step* step = step_of(stamp.thread);
  const Phase phase = range.kind == Kind::Phase ? names_.intern(stamp.text, stamp.time).labels : Phase::Other;
  if (phase == Phase::Gc) {
    collecting_garbage_ = range.token;
    pause_marked_steps(stamp, range.token, true);
  } else {
    note_activity(step, stamp.time);
  }
  // A garbage collection alone does not start a window.
  if (step == nullptr ||
      (phase == Phase::Gc && step->begin.origin == Origin::Window && step->progress.first_work == 0)) {
    return;
  }
  ++(range.kind == Kind::Op ? step->counts.ops : step->counts.ranges);
  if ((range.kind == Kind::Op && !step->recording.records_ops) ||
      (range.kind == Kind::Module && !step->is_deep())) {
    return;
  }
  if (step->progress.first_work == 0 && phase != Phase::Gc) [[unlikely]] {
    step->progress.first_work = step->progress.last_work = stamp.time;
    if (step->begin.origin == Origin::Window && step->tree.nodes.size() == 1) {
      // A window begins with its work, and on that work's thread.
      step->root().start = stamp.time;
      step->root().thread = stamp.thread;
      step->phases = PhaseClock(stamp.time);
    }
  }
  if (phase == Phase::Backward) {
    release_held();
    if (!step->phases.saw_backward()) {
      step->memory.activations = step->memory.live;
    }
  }
  step->counts.compilations += phase == Phase::Compile ? 1 : 0;
  ranges_.begin(*step, stamp, range, names_.intern(stamp.text, stamp.time));
}

void Assembler::on(const Stamp& stamp, const RangeEnd& range) {
  ranges_.end(stamp, range);
  if (collecting_garbage_ == range.token) {
    collecting_garbage_.reset();
    pause_marked_steps(stamp, range.token, false);
  } else {
    note_activity(step_of(stamp.thread), stamp.time);
  }
}

// A garbage collection holds the GIL, so its time counts in every open step.
void Assembler::pause_marked_steps(const Stamp& stamp, uint64_t token, bool paused) {
  const Step* own = step_of(stamp.thread);
  for (const auto& [id, step] : open_) {
    if (!paused) {
      step->phases.leave(token, stamp.time);
    } else if (step.get() != own) {
      step->phases.enter(Phase::Gc, token, stamp.time);
    }
  }
}

void Assembler::on(const Stamp& stamp, const RangeNote& /*note*/) {
  if (const Ranges::Place place = place_of(stamp); place.own) {
    place.step->evidence.compile_reason = valid_utf8(stamp.text);
    place.step->tree.add_detail(place.node, Note{place.step->evidence.compile_reason});
  }
}

void Assembler::on(const Stamp& stamp, const StepBegin& begin) {
  Step& step = *(open_[begin.id] = std::make_unique<Step>(stamp, begin));
  if (begin.plan.level == Level::Deep) {
    step.recording.detail_limit = detail_limit_;
    step.memory.footprint.emplace();
  }
  step.gpu.capture = capturing_ ? Capture::Whole : Capture::None;
  if (!step.is_deep() &&
      std::ranges::none_of(open_, [](const auto& open) { return open.second->is_deep(); })) {
    memory_.forget_unobserved();
  }
  if (begin.origin == Origin::Marked) {
    marked_[stamp.thread].push_back(&step);
    note_activity(&step, stamp.time);
  } else {
    switch_automatic(step);
  }
}

void Assembler::switch_automatic(Step& next) {
  const Nanos time = next.root().start;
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
    note_activity(&next, time);
  }
  if (!next.begin.extends_previous) {
    release_held();
    held_ = std::move(ended);
  } else if (held_) {
    held_->append(*ended);
  } else {
    // The step that this belongs to has been passed on already. Marking it `first` keeps it out of the
    // histogram and the baseline.
    ended->begin.first = true;
    --ended->begin.number;
    held_ = std::move(ended);
  }
  held_until_ = time + (next.begin.provisional ? kProvisionalHold : kHold);
  if (held_->begin.origin == Origin::Window) {
    release_held();
  }
}

std::unique_ptr<Step> Assembler::close(Step& step, Step* next, Nanos time) {
  ranges_.cut(step, next, time);
  if (step.begin.origin == Origin::Window && step.progress.first_work != 0 && !step.outcome.failure) {
    time = std::ranges::max(step.tree.nodes, {}, &Node::end).end;
  }
  end_at(step, time);
  for (auto& [thread, marked] : marked_) {
    std::erase(marked, &step);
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
    pass_on(std::move(ended));
  }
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

void Assembler::on(const Stamp& stamp, const StepSwitch& change) {
  if (Step* step = find(change.id); step != nullptr) {
    MarkedSteps& marked = marked_[stamp.thread];
    std::erase(marked, step);
    if (change.running) {
      marked.push_back(step);
      step->root().thread = stamp.thread;
    }
    note_activity(step, stamp.time);
  }
}

void Assembler::on(const Stamp& /*stamp*/, const StepNumber& change) {
  if (Step* step = find(change.id); step != nullptr) {
    step->begin.number = change.number;
  }
}

void Assembler::on(const Stamp& stamp, const StepAttribute& attribute) {
  if (Step* step = find(attribute.id); step != nullptr) {
    step->tree.add_detail(kRoot, Attribute{valid_utf8(stamp.text.substr(0, attribute.key_size)),
                                           std::string(stamp.text.substr(attribute.key_size))});
  }
}

void Assembler::on(const Stamp& stamp, const StepFailure& failure) {
  if (Step* step = find(failure.id); step != nullptr) {
    step->outcome.failure = {valid_utf8(stamp.text.substr(0, failure.type_size)),
                             valid_utf8(stamp.text.substr(failure.type_size, failure.message_size)),
                             valid_utf8(stamp.text.substr(failure.type_size + failure.message_size))};
  }
}

void Assembler::on(const Stamp& stamp, const OptimizerBuilt& /*built*/) {
  trains_ = true;
  if (automatic_ != nullptr && automatic_->begin.first) {
    automatic_->phases.settle(stamp.time);
  }
}

void Assembler::on(const Stamp& stamp, const Evaluation& evaluation) {
  // Only a job that trains evaluates. Loading a model sets eval mode too, and a server never leaves it.
  Step* step = step_of(stamp.thread);
  if (step != nullptr && !step->begin.first && trains_ && step->root().thread == stamp.thread) {
    step->phases.evaluation(evaluation.edge, stamp.time);
  }
}

void Assembler::on(const Stamp& stamp, const Work& work) {
  entry_for(work_, stamp.text, kMaxWorkUnits).second += work.amount;
}

void Assembler::on(const Stamp& stamp, const Gap& /*gap*/) {
  ranges_.abandon(stamp);
  for (const auto& [id, step] : open_) {
    step->recording.has_gaps = true;
  }
}

void Assembler::on(const Stamp& stamp, const ThreadExit& /*exit*/) {
  ranges_.thread_exited(stamp);
  details_.forget(stamp.thread);
  marked_.erase(stamp.thread);
}

void Assembler::on(const Stamp& stamp, const DeviceMemory& reading) {
  if (Step* step = step_of(stamp.thread); step != nullptr) {
    step->gpu.add(reading);
  }
}

void Assembler::on(const Stamp& stamp, const Footprint& footprint) {
  if (Step* step = step_of(stamp.thread); step != nullptr) {
    step->memory.add(footprint);
  }
}

void Assembler::on(const Stamp& /*stamp*/, const DeviceCapture& capture) {
  capturing_ = capture.on;
  for (const auto& [id, step] : open_) {
    const Capture from_the_start = capture.on ? Capture::Whole : Capture::None;
    const bool untouched =
        step->counts.ops == 0 && step->recording.records_ops == capture.on && !step->recording.overdue;
    step->gpu.capture = untouched ? from_the_start : Capture::Partial;
  }
}

void Assembler::on(const Stamp& /*stamp*/, const DeviceEvent& event) {
  for (const auto& [id, step] : open_) {
    add_device_event(*step, event, true);
  }
  if (held_) {
    add_device_event(*held_, event, false);
  }
  pending_.note(event);
}

void Assembler::on(const Stamp& stamp, const Perturbation& /*disturbance*/) {
  if (Step* step = step_of(stamp.thread); step != nullptr) {
    step->recording.perturbed = true;
  }
}

void Assembler::replay(const RecordedStep& recorded) {
  Step step(recorded.start, recorded.begin);
  step.recording.detail_limit = detail_limit_;
  step.gpu.capture = Capture::Whole;
  step.gpu.captured_since = recorded.profile_start;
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
  pending_.deliver(step);
}

void Assembler::on(const Stamp& stamp, const RangeMetadata& of_range) {
  const auto& [metadata, token] = of_range;
  const Ranges::Place place = place_of(stamp, token);
  if ((place.own || token == 0) && !(metadata.text.empty() && metadata.category.empty())) {
    place.step->tree.add_detail(place.node, metadata);
  }
}

void Assembler::on(const Stamp& stamp, const RecordedWork& recorded) {
  const Ranges::Place place = place_of(stamp);
  if (const NodeIndex node = pending_.add_work(*place.step, place.node, recorded.work); node != kRoot) {
    place.step->tree.add_detail(node, recorded.metadata);
  }
}

void Assembler::advance(Nanos now) {
  // An optimizer that is under way may yet extend the last step.
  const bool stepping = automatic_ != nullptr && !automatic_->phases.saw_backward() &&
                        now < held_until_ + kProvisionalHold && automatic_->phases.inside(Phase::Optimizer);
  if (now >= held_until_ && !stepping) {
    release_held();
  }
  pending_.release(now, oldest_unheld());
  if (names_.crowded()) {
    forget_names(now);
  }
}

Nanos Assembler::oldest_unheld() const {
  Nanos oldest = held_ ? held_->root().start : INT64_MAX;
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

void Assembler::finish(Nanos now) {
  release_held();
  if (automatic_ != nullptr && automatic_->begin.first && !trains_ && !automatic_->outcome.failure) {
    become_window(*automatic_);
  }
  while (!open_.empty()) {
    std::unique_ptr<Step> step = close(*open_.begin()->second, nullptr, now);
    // What follows the last optimizer step is no step, unless the job died in it.
    if (step->begin.origin == Origin::Window || step->outcome.failure || step->memory.failed_allocation) {
      pass_on(std::move(step));
    } else if (step->begin.origin == Origin::Marked) {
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
