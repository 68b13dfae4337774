// The part of the assembler that says which step a thread works for.
#include "assemble/assembler.h"

namespace otelprof {

Step* Assembler::automatic_of(ThreadId thread) {
  if (loops_.size() <= 1) {
    return window_is_suspended() ? nullptr : automatic_;
  }
  for (const auto& [number, loop] : loops_) {
    if (loop.thread == thread) {
      return loop.open;
    }
  }
  return nullptr;
}

Step* Assembler::step_of(ThreadId thread) {
  const std::optional<Step*> marked = marked_.of(thread);
  if (marked && *marked != nullptr) {
    return *marked;
  }
  Step* automatic = automatic_of(thread);
  if (!marked) {
    return automatic != nullptr ? automatic : only_possible_step();
  }
  // What a server's thread does between its requests is no part of another thread's training.
  return automatic != nullptr && (!trains_ || automatic->root().thread == thread) ? automatic : nullptr;
}

// A thread with no steps of its own belongs to the only open step, or to the only one in a backward pass.
Step* Assembler::only_possible_step() {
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

void Assembler::note_stray_op(ThreadId thread) {
  const bool may_help = open_.size() > 1 && !marked_.of(thread);
  if (may_help || window_is_suspended()) {
    losses_.add("events", "no_step");
  }
  if (!may_help || window_is_suspended()) {
    return;
  }
  // The op may be the work of any marked step, or of any loop's backward pass, so those may not be whole.
  for (const auto& [id, step] : open_) {
    if (step->begin.origin == Origin::Marked || step->phases.inside(Phase::Backward)) {
      step->recording.has_gaps = step->recording.has_gaps || step->recording.records_ops;
    }
  }
}

void Assembler::on(const Stamp& stamp, const ThreadExit& /*exit*/) {
  ranges_.thread_exited(stamp);
  details_.forget(stamp.thread);
  marked_.thread_exited(stamp.thread);
  end_pause(stamp.thread, false);
  for (auto& [number, loop] : loops_) {
    if (loop.thread == stamp.thread) {
      loop.open->progress.thread_has_exited = true;
    }
  }
}

}  // namespace otelprof
