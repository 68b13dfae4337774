#include "assemble/ranges.h"

#include <algorithm>
#include <utility>

#include "assemble/forward_passes.h"

namespace otelprof {
namespace {

// Phases give a trace its shape, so they get nodes for a while after ops have stopped getting them.
constexpr int64_t kExtraPhaseNodes = 4096;

Phase phase_of(Kind kind, const Name& name) {
  if (kind == Kind::Phase) {
    return name.labels;
  }
  return kind == Kind::Annotation ? name.marks : Phase::Other;
}

}  // namespace

void Ranges::begin(Step& step, const Stamp& stamp, const RangeBegin& range, const Name& name) {
  Stack& stack = stack_of(stamp.thread);
  if (stack.size() >= max_depth_) [[unlikely]] {
    // No program nests this deep, so the oldest range was never ended.
    close_at(stack, 0, stamp.time);
    losses_.add("ranges", "never_ended");
  }
  // Its time stays with the op that it implements.
  if (name.dispatches_to_python && !stack.empty() && stack.back().kind == Kind::Op) {
    return;
  }
  Frame frame{.token = range.token,
              .name = &name,
              .step = &step,
              .start = stamp.time,
              .thread = stamp.thread,
              .kind = range.kind == Kind::Annotation && name.collective ? Kind::Collective : range.kind,
              .async = range.async};
  open(frame, parent_for(frame, stack, stack.size()));
  if (frame.kind == Kind::Op) {
    ++frame.total->calls;
    step.counts.model_ops += name.model_op ? 1 : 0;
  }
  if (frame.async) {
    detach(frame);
  } else {
    stack.push_back(frame);
  }
}

NodeIndex Ranges::parent_for(const Frame& frame, const Stack& stack, size_t depth) {
  while (depth-- > 0) {
    if (stack[depth].step == frame.step) {
      return stack[depth].node;
    }
  }
  return frame.thread != frame.step->root().thread ? frame.step->tree.open_backward : kRoot;
}

void Ranges::open(Frame& frame, NodeIndex parent) {
  Step& step = *frame.step;
  frame.folded = spare_nodes_ <= (frame.kind == Kind::Phase ? -kExtraPhaseNodes : 0);
  if (frame.folded) {
    frame.node = parent;
    ++step.tree.nodes[parent].folded;
  } else {
    --spare_nodes_;
    frame.node = static_cast<NodeIndex>(step.tree.nodes.size());
    step.tree.nodes.push_back({.start = frame.start,
                               .name = frame.name,
                               .parent = parent,
                               .thread = frame.thread,
                               .kind = frame.kind,
                               .async = frame.async,
                               .carried = frame.carried});
  }
  if (frame.kind == Kind::Op) {
    frame.total = &step.ops[frame.name];
    ++step.progress.open_ops;
  } else {
    enter_phase(frame);
  }
}

void Ranges::enter_phase(Frame& frame) {
  Step& step = *frame.step;
  const Phase phase = phase_of(frame.kind, *frame.name);
  const bool in_backward = step.phases.inside(Phase::Backward);
  if (phase == Phase::Backward && !in_backward) {
    step.root().thread = frame.thread;
    step.tree.open_backward = frame.node;
    step.counts.backward_passes += frame.carried ? 0 : 1;
  }
  if (frame.kind == Kind::Collective && !frame.carried) {
    // Python's calls show when it waits. DDP's reducer and functional collectives wait in C++.
    frame.implies_wait =
        !frame.name->point_to_point && (in_backward || !step.phases.inside(Phase::Collective));
    if (frame.implies_wait) {
      step.phases.collective_launched(frame.start);
    }
    step.evidence.last_collective = frame.name->text;
  } else if ((phase != Phase::Other || frame.kind == Kind::Phase) &&
             (frame.thread == step.root().thread || in_backward || phase == Phase::Gc)) {
    // Other threads' loading and saving overlap the step. But their garbage collections hold the GIL, and so
    // block it.
    ForwardPasses::before(step, frame.start, phase);
    step.phases.enter(phase, frame.token, frame.start);
  }
}

void Ranges::close(const Frame& frame, Nanos time) {
  Step& step = *frame.step;
  const Nanos end = std::max(time, frame.start);
  const Nanos self = std::max<Nanos>(end - frame.start - frame.child_time, 0);
  if (!frame.folded) {
    step.tree.nodes[frame.node].end = end;
    step.tree.nodes[frame.node].self = self;
  }
  if (frame.kind == Kind::Op) {
    frame.total->self += frame.async ? 0 : self;
    if (frame.folded) {
      step.add_folded_op(frame.name, frame.start, {frame.carried ? 0U : 1U, frame.async ? 0 : self});
    }
    step.progress.last_work = end;
    --step.progress.open_ops;
    return;
  }
  if (frame.implies_wait && !frame.carried) {
    step.phases.collective_done(end);
  } else {
    step.phases.leave(frame.token, end);
  }
  if (!step.phases.inside(Phase::Backward)) {
    step.tree.open_backward = kRoot;
  }
  if (phase_of(frame.kind, *frame.name) != Phase::Gc) {
    step.progress.last_work = end;
  }
}

void Ranges::close_at(Stack& stack, size_t depth, Nanos time) {
  const Frame& frame = stack[depth];
  close(frame, time);
  if (depth > 0 && !frame.async && !stack[depth - 1].async) {
    stack[depth - 1].child_time += time - frame.start;
  }
  stack.erase(stack.begin() + static_cast<ptrdiff_t>(depth));
}

bool Ranges::end_in(Stack& stack, uint64_t token, Nanos time) {
  for (size_t depth = stack.size(); depth-- > 0;) {
    if (stack[depth].token == token) {
      close_at(stack, depth, time);
      return true;
    }
  }
  return false;
}

// An end with no begin is ordinary: recording started while the range was open.
void Ranges::end(const Stamp& stamp, const RangeEnd& range) {
  if (end_in(stack_of(stamp.thread), range.token, stamp.time) || end_in(detached_, range.token, stamp.time) ||
      range.is_op) {
    return;
  }
  for (auto& [thread, stack] : stacks_) {
    if (end_in(stack, range.token, stamp.time)) {
      return;
    }
  }
}

Ranges::Place Ranges::innermost(ThreadId thread, uint64_t token) {
  const bool detached = token != 0 && !detached_.empty() && detached_.back().token == token;
  const Stack& stack = detached ? detached_ : stack_of(thread);
  if (stack.empty() || (token != 0 && stack.back().token != token)) {
    return {};
  }
  return {.step = stack.back().step, .node = stack.back().node, .own = !stack.back().folded};
}

void Ranges::detach(const Frame& frame) {
  if (detached_.size() >= kMaxAsync) {
    close_at(detached_, 0, frame.start);
    losses_.add("ranges", "never_ended");
  }
  detached_.push_back(frame);
  detached_.back().async = true;
}

void Ranges::cut(Step& step, Step* next, Nanos time) {
  for (auto& [thread, stack] : stacks_) {
    cut_stack(stack, step, next, time);
  }
  cut_stack(detached_, step, next, time);
}

void Ranges::cut_stack(Stack& stack, Step& step, Step* next, Nanos time) {
  Stack carried;
  for (size_t depth = stack.size(); depth-- > 0;) {
    const Frame& frame = stack[depth];
    if (frame.step != &step) {
      continue;
    }
    if (!frame.folded) {
      step.tree.nodes[frame.node].unfinished = true;
    }
    if (next != nullptr && (frame.kind != Kind::Op || next->recording.records_ops)) {
      carried.push_back(frame);
    }
    close_at(stack, depth, time);
  }
  for (; !carried.empty(); carried.pop_back()) {
    Frame& frame = carried.back();
    frame.step = next;
    frame.start = time;
    frame.child_time = 0;
    frame.carried = true;
    frame.name->last_used = time;
    open(frame, frame.async ? kRoot : parent_for(frame, stack, stack.size()));
    stack.push_back(frame);
  }
}

std::vector<std::string> Ranges::cut_copy(const Step& step, Step& copy, Nanos time) const {
  std::vector<std::string> names;
  const auto cut_frames = [&](const Stack& stack) {
    for (size_t depth = 0; depth < stack.size(); ++depth) {
      const Frame& frame = stack[depth];
      if (frame.step != &step) {
        continue;
      }
      names.push_back(frame.name->text);
      if (!frame.folded) {
        const bool encloses = !frame.async && depth + 1 < stack.size();
        Node& node = copy.tree.nodes[frame.node];
        node.end = time;
        node.self =
            std::max<Nanos>((encloses ? stack[depth + 1].start : time) - frame.start - frame.child_time, 0);
        node.unfinished = true;
      }
    }
  };
  for (const auto& [thread, stack] : stacks_) {
    cut_frames(stack);
  }
  cut_frames(detached_);
  return names;
}

void Ranges::abandon(const Stamp& stamp) {
  for (Stack& stack = stack_of(stamp.thread); !stack.empty();) {
    close_at(stack, stack.size() - 1, stamp.time);
  }
}

void Ranges::thread_exited(const Stamp& stamp) {
  for (Stack& stack = stack_of(stamp.thread); !stack.empty();) {
    if (stack.back().kind == Kind::Annotation) {
      detach(stack.back());
      stack.pop_back();
    } else {
      close_at(stack, stack.size() - 1, stamp.time);
    }
  }
  stacks_.erase(stamp.thread);
  last_stack_ = nullptr;
}

}  // namespace otelprof
