#include "convert/assembler.h"

#include <algorithm>
#include <utility>

#include "convert/device.h"
#include "otlp/utf8.h"
#include "pace/planner.h"

namespace otelprof {
namespace {

constexpr size_t kMaxWorkUnits = 16;
constexpr Nanos kHold = 150 * kMillisecond;
constexpr Nanos kProvisionalHold = 10 * kSecond;

// Which phase has the time between a step's last marked phase and its end.
Phase rest_of(const Step& step) {
  if (!step.phases.saw_backward()) {
    return step.begin.origin == Origin::Train ? Phase::Other : Phase::Forward;
  }
  // A compiled optimizer opens no range.
  const bool ended_by_optimizer = step.begin.origin == Origin::Train && !step.failure && !step.stall;
  return ended_by_optimizer && !step.phases.optimizer_followed_backward() ? Phase::Optimizer : Phase::Other;
}

void end_at(Step& step, Nanos time) {
  step.root().end = std::max(time, step.root().start);
  step.phases.finish(step.root().end, rest_of(step));
}

void append(Step& step, Step& tail) {
  const auto nodes = static_cast<NodeIndex>(step.nodes.size()) - 1;
  const auto details = static_cast<uint32_t>(step.details.size());
  for (auto node = tail.nodes.begin() + 1; node != tail.nodes.end(); ++node) {
    node->parent += node->parent != kRoot ? nodes : 0;
    node->details += node->details != 0 ? details : 0;
    step.nodes.push_back(*node);
  }
  for (DetailLink& link : tail.details) {
    if (auto* facts = std::get_if<OpFacts>(&link.detail)) {
      facts->forward = kRoot;
    }
    step.details.push_back({std::move(link.detail), link.older != 0 ? link.older + details : 0});
  }
  for (const auto& [name, total] : tail.ops) {
    step.ops[name] += total;
  }
  step.root().end = tail.root().end;
  step.root().folded += tail.root().folded;
  step.phases.absorb(tail.phases);
  step.has_gaps = step.has_gaps || !tail.fully_recorded();
  step.capture = step.capture == tail.capture ? step.capture : Capture::Partial;
  step.device_timing.behind += tail.device_timing.behind;
  for (const DeviceMemory& reading : tail.device_memory) {
    Memory::add(step, reading);
  }
  step.flops += tail.flops;
  Memory::append(step.memory, tail.memory);
  step.ops_seen += tail.ops_seen;
  step.ranges_seen += tail.ranges_seen;
  step.compilations += tail.compilations;
}

// Start-up that led to no training was the first window.
void become_window(Step& step) {
  step.begin.origin = Origin::Window;
  step.name = Name("window");
}

}  // namespace

Assembler::Assembler(const Capacity& capacity, Losses& losses, std::function<void(Step&)> on_finished)
    : losses_(losses),
      names_(capacity.names, losses),
      ranges_(capacity, losses),
      memory_(losses),
      describer_(memory_, losses),
      completion_(names_, ranges_, losses, std::move(on_finished)) {}

Step* Assembler::find(StepId id) {
  const auto found = open_.find(id);
  return found != open_.end() ? found->second.get() : nullptr;
}

Step* Assembler::step_of(ThreadId thread) {
  return automatic_ != nullptr ? automatic_ : marked_step_of(thread);
}

Step* Assembler::marked_step_of(ThreadId thread) {
  if (const auto marks = marks_.find(thread); marks != marks_.end()) {
    return marks->second.empty() ? nullptr : marks->second.back();
  }
  // A thread that never marks steps works for one that does, where it is plain for which.
  Step* employer = nullptr;
  for (const auto& [id, step] : open_) {
    if (open_.size() == 1 || step->phases.inside(Phase::Backward)) {
      if (employer != nullptr) {
        return nullptr;
      }
      employer = step.get();
    }
  }
  return employer;
}

Ranges::Place Assembler::place_of(const Stamp& stamp, uint64_t token) {
  Step* step = step_of(stamp.thread);
  const Ranges::Place place = ranges_.innermost(stamp.thread, token);
  return place.step == step ? place : Ranges::Place{.step = step};
}

void Assembler::note_activity(Step* step, Nanos time) {
  last_activity_ = time;
  if (step != nullptr) {
    step->last_activity = time;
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
  // A window has not begun until it has work.
  if (step == nullptr ||
      (phase == Phase::Gc && step->begin.origin == Origin::Window && step->first_work == 0)) {
    return;
  }
  ++(range.kind == Kind::Op ? step->ops_seen : step->ranges_seen);
  if ((range.kind == Kind::Op && !step->records_ops) || (range.kind == Kind::Module && !step->is_deep())) {
    return;
  }
  if (step->first_work == 0 && phase != Phase::Gc) [[unlikely]] {
    step->first_work = step->last_work = stamp.time;
    if (step->begin.origin == Origin::Window && step->nodes.size() == 1) {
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
  step->compilations += phase == Phase::Compile ? 1 : 0;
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

// A collection holds the GIL, and so holds up every other request too.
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
    place.step->compile_reason = valid_utf8(stamp.text);
    place.step->add_detail(place.node, Note{place.step->compile_reason});
  }
}

void Assembler::on(const Stamp& stamp, const StepBegin& begin) {
  Step& step = *(open_[begin.id] = std::make_unique<Step>(stamp, begin));
  step.capture = capturing_ ? Capture::Whole : Capture::None;
  if (!step.is_deep() &&
      std::ranges::none_of(open_, [](const auto& open) { return open.second->is_deep(); })) {
    memory_.forget_unobserved();
  }
  if (begin.origin == Origin::Marked) {
    marks_[stamp.thread].push_back(&step);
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
    append(*held_, *ended);
  } else {
    // Too late to extend the last step. Its tail is reported as a step, but not judged as one.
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
  if (step.begin.origin == Origin::Window && step.first_work != 0 && !step.failure) {
    time = std::ranges::max(step.nodes, {}, &Node::end).end;
  }
  end_at(step, time);
  for (auto& [thread, marks] : marks_) {
    std::erase(marks, &step);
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
    // The user marks steps from here on, so this one will never be whole.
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
  completion_.hold(std::move(step));
  completion_.release(now, oldest_unheld());
}

void Assembler::on(const Stamp& stamp, const StepSwitch& change) {
  if (Step* step = find(change.id); step != nullptr) {
    Marks& marks = marks_[stamp.thread];
    std::erase(marks, step);
    if (change.running) {
      marks.push_back(step);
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
    step->add_detail(kRoot, Attribute{valid_utf8(stamp.text.substr(0, attribute.key_size)),
                                      std::string(stamp.text.substr(attribute.key_size))});
  }
}

void Assembler::on(const Stamp& stamp, const StepFailure& failure) {
  if (Step* step = find(failure.id); step != nullptr) {
    step->failure = {valid_utf8(stamp.text.substr(0, failure.type_size)),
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
  // Loading a model leaves it in eval mode, and a server's whole work is evaluation.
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
    step->has_gaps = true;
  }
}

void Assembler::on(const Stamp& stamp, const ThreadExit& /*exit*/) {
  ranges_.thread_exited(stamp);
  describer_.forget(stamp.thread);
  marks_.erase(stamp.thread);
}

void Assembler::on(const Stamp& stamp, const DeviceMemory& reading) {
  if (Step* step = step_of(stamp.thread); step != nullptr) {
    Memory::add(*step, reading);
  }
}

void Assembler::on(const Stamp& /*stamp*/, const DeviceCapture& capture) {
  capturing_ = capture.on;
  for (const auto& [id, step] : open_) {
    const Capture from_the_start = capture.on ? Capture::Whole : Capture::None;
    const bool untouched = step->ops_seen == 0 && step->records_ops == capture.on && !step->watch.overdue;
    step->capture = untouched ? from_the_start : Capture::Partial;
  }
}

void Assembler::on(const Stamp& /*stamp*/, const DeviceMark& mark) {
  for (const auto& [id, step] : open_) {
    note_mark(*step, mark, true);
  }
  if (held_) {
    note_mark(*held_, mark, false);
  }
  completion_.note(mark);
}

void Assembler::on(const Stamp& stamp, const Disturbance& /*disturbance*/) {
  if (Step* step = step_of(stamp.thread); step != nullptr) {
    step->disturbed = true;
  }
}

void Assembler::replay(const Stamp& stamp, const StepBegin& begin, Nanos end,
                       const std::function<void()>& tell) {
  Step step(stamp, begin);
  step.replayed = true;
  step.capture = Capture::Whole;
  // A window must not wait for its first op: it may have only kernels.
  step.first_work = INT64_MIN;
  step.phases = PhaseClock(stamp.time, end);
  automatic_ = &step;
  tell();
  automatic_ = nullptr;
  describer_.forget_all();
  end_at(step, end);
  completion_.deliver(step);
}

void Assembler::on(const Stamp& stamp, const Metadata& metadata, uint64_t token) {
  const Ranges::Place place = place_of(stamp, token);
  if ((place.own || token == 0) && !(metadata.text.empty() && metadata.category.empty())) {
    place.step->add_detail(place.node, metadata);
  }
}

void Assembler::on(const Stamp& stamp, const DeviceWork& work, const Metadata& metadata) {
  const Ranges::Place place = place_of(stamp);
  if (const NodeIndex node = completion_.add_work(*place.step, place.node, work); node != kRoot) {
    place.step->add_detail(node, metadata);
  }
}

void Assembler::advance(Nanos now) {
  // An optimizer that is under way may yet extend the last step.
  const bool stepping = automatic_ != nullptr && !automatic_->phases.saw_backward() &&
                        now < held_until_ + kProvisionalHold && automatic_->phases.inside(Phase::Optimizer);
  if (now >= held_until_ && !stepping) {
    release_held();
  }
  completion_.release(now, oldest_unheld());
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
  const Nanos oldest = std::min({now, oldest_unheld(), completion_.oldest_start()});
  if (std::exchange(names_forgotten_up_to_, oldest) != oldest) {
    // Threads' clocks may disagree a little, and a name in use must never go.
    names_.forget_unused_since(oldest - kMillisecond);
  }
}

void Assembler::finish(Nanos now) {
  release_held();
  if (automatic_ != nullptr && automatic_->begin.first && !trains_ && !automatic_->failure) {
    become_window(*automatic_);
  }
  while (!open_.empty()) {
    std::unique_ptr<Step> step = close(*open_.begin()->second, nullptr, now);
    // What follows the last optimizer step is no step, unless the job died in it.
    if (step->begin.origin == Origin::Window || step->failure || step->memory.exhaustion) {
      pass_on(std::move(step));
    } else if (step->begin.origin == Origin::Marked) {
      losses_.add("steps", "still_open");
    }
  }
  automatic_ = nullptr;
  completion_.release(INT64_MAX, INT64_MAX);
}

Step Assembler::copy_of_stuck(const Step& step, Nanos now) const {
  Step copy = step;
  copy.stall = {.open_ranges = ranges_.cut_copy(step, copy, now)};
  end_at(copy, now);
  return copy;
}

}  // namespace otelprof
