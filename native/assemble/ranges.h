#pragma once

#include <cstddef>
#include <string>
#include <unordered_map>
#include <vector>

#include "model/step.h"

namespace otelprof {

struct Capacity {
  // Past this many in all live steps, a range is folded into its parent as it arrives.
  size_t nodes = 250'000;
  size_t names = 16'384;
  // Of the ranges on one thread.
  size_t depth = 512;
  // Of the details in one deep step.
  size_t detail_bytes = size_t{16} << 20U;
};

// Pairs the begins and ends of ranges, and builds each step's tree and op totals from them.
class Ranges {
 public:
  static constexpr size_t kMaxAsync = 4096;

  Ranges(const Capacity& capacity, Losses& losses)
      : max_depth_(capacity.depth), spare_nodes_(static_cast<int64_t>(capacity.nodes)), losses_(losses) {}

  void begin(Step& step, const Stamp& stamp, const RangeBegin& range, const Name& name);
  void end(const Stamp& stamp, const RangeEnd& range);

  struct Place {
    Step* step = nullptr;
    NodeIndex node = kRoot;
    // False if the range was folded into `node` as it arrived.
    bool own = false;
  };
  // The thread has waited for a device, which is not the innermost range's own time.
  void leave_out(ThreadId thread, Nanos time) {
    if (Stack& stack = stack_of(thread); !stack.empty()) {
      stack.back().child_time += time;
    }
  }
  // The thread's innermost range. With a token, only if it is that range, or the newest detached one is.
  Place innermost(ThreadId thread, uint64_t token = 0);

  // Ends the step's open ranges at its end. They continue in `next`, if there is one.
  void cut(Step& step, Step* next, Nanos time);
  // Ends the step's open ranges in `copy` alone, and gives their names, outermost first.
  std::vector<std::string> cut_copy(const Step& step, Step& copy, Nanos time) const;

  // The thread's records have a gap, so any of its open ranges may never end.
  void abandon(const Stamp& stamp);
  // Its user ranges may still end on another thread.
  void thread_exited(const Stamp& stamp);

  bool take_node() {
    const bool room = spare_nodes_ > 0;
    spare_nodes_ -= room ? 1 : 0;
    return room;
  }
  void release_nodes(const Step& step) { spare_nodes_ += static_cast<int64_t>(step.tree.nodes.size()) - 1; }

 private:
  struct Frame {
    uint64_t token = 0;
    const Name* name = nullptr;
    Step* step = nullptr;
    // Of an op, in that step.
    OpTotal* total = nullptr;
    Nanos start = 0;
    Nanos child_time = 0;
    // Its own node, or the ancestor that it was folded into.
    NodeIndex node = kRoot;
    ThreadId thread = 0;
    Kind kind = Kind::Op;
    bool async = false;
    bool folded = false;
    // It began in an earlier step.
    bool carried = false;
    // It is a collective that its thread is taken to wait for, until the thread shows otherwise.
    bool implies_wait = false;
  };
  using Stack = std::vector<Frame>;

  Stack& stack_of(ThreadId thread) {
    if (last_stack_ == nullptr || last_thread_ != thread) [[unlikely]] {
      last_thread_ = thread;
      last_stack_ = &stacks_[thread];
    }
    return *last_stack_;
  }

  static NodeIndex parent_for(const Frame& frame, const Stack& stack, size_t depth);
  void open(Frame& frame, NodeIndex parent);
  static void enter_phase(Frame& frame);
  static void close(const Frame& frame, Nanos time);
  static void close_at(Stack& stack, size_t depth, Nanos time);
  static bool end_in(Stack& stack, uint64_t token, Nanos time);
  void cut_stack(Stack& stack, Step& step, Step* next, Nanos time);
  void detach(const Frame& frame);

  std::unordered_map<ThreadId, Stack> stacks_;
  ThreadId last_thread_ = 0;
  Stack* last_stack_ = nullptr;
  // Open ranges that enclose nothing: asynchronous ones, and those whose thread has gone.
  Stack detached_;
  size_t max_depth_;
  int64_t spare_nodes_;
  Losses& losses_;
};

}  // namespace otelprof
