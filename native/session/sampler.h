#pragma once

#include <set>

#include "assemble/assembler.h"
#include "model/stacks.h"
#include "session/run_sampler.h"

namespace otelprof {

// Samples the Python stacks of the open steps. It runs on the drain thread after each pass, and needs no GIL,
// so it finds Python code as readily as ops. It reads no clock.
class StackSampler {
 public:
  StackSampler(RunLines& run_lines, ReadStacks read_stacks, ReadWorker read_worker,
               std::function<bool(ThreadId)> is_inside_op, std::function<bool(ThreadId)> is_in_repeated_call,
               ReadCpuTime read_cpu_time)
      : run_lines_(run_lines),
        read_stacks_(std::move(read_stacks)),
        read_worker_(std::move(read_worker)),
        is_inside_op_(std::move(is_inside_op)),
        is_in_repeated_call_(std::move(is_in_repeated_call)),
        read_cpu_time_(std::move(read_cpu_time)) {}

  void sample(const Assembler::OpenSteps& steps, Nanos now);
  // The sampled time in which start-up has done more than import, or wait for child processes, since an
  // optimizer was built.
  [[nodiscard]] Nanos start_up_work() const { return start_up_work_; }
  void job_trains() { trains_ = true; }

 private:
  int sample(Step& step, Nanos now, Nanos time);

  void sample_worker(const Assembler::OpenSteps& steps, Nanos now);

  void add_to_run(Step& step, const ThreadStack& stack, Phase phase, Nanos now, Nanos time);
  void watch_loop(Step& step, const ThreadStack& stack, Nanos now);

  RunLines& run_lines_;
  ReadStacks read_stacks_;
  // This callback may be empty.
  ReadWorker read_worker_;
  std::function<bool(ThreadId)> is_inside_op_;
  // No event shows such a call of a model while it runs.
  std::function<bool(ThreadId)> is_in_repeated_call_;
  // This callback may be empty.
  ReadCpuTime read_cpu_time_;
  // Autograd's threads run Python only in a backward pass. These have been seen to run it at other times.
  std::set<uint64_t> not_autograds_;
  // The threads that run a marked step which is not tentative, as of this sample.
  std::set<uint64_t> in_marked_steps_;
  bool trains_ = false;
  Nanos start_up_work_ = 0;
  // The latest sample of a backward pass or an optimizer lay in a loop that is known.
  bool knows_loop_ = true;
  // Of the latest sample past the loop.
  Site last_innermost_;
  std::optional<Nanos> last_cpu_time_;
  Nanos last_ = 0;
  Nanos due_ = 0;
  Nanos worker_due_ = 0;
  // The exception that was last seen being handled, and the step in which it was first seen.
  std::string handling_;
  StepId handling_since_ = 0;
};

// A script that has left its training loop is like a notebook between two cells. Says whether this one has.
bool went_idle(Step& step, const ThreadStack& stack);

}  // namespace otelprof
