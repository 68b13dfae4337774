// Samples the stacks of threads that are in no step, for `RunLines`.
#pragma once

#include <condition_variable>
#include <map>
#include <mutex>

#include "assemble/assembler.h"
#include "base/threads.h"
#include "model/stacks.h"
#include "totals/run_lines.h"

namespace otelprof {

// A read takes about a microsecond, so deep stacks and many threads are sampled less often.
inline constexpr Nanos kPeriodPerRead = 600 * kMicrosecond;

// A sample that stands for `time`. The stack must have a frame.
RunLine run_line_of(const ThreadStack& stack, bool is_running, Nanos time);

// Gives a thread's CPU time, if the thread is known and alive.
using ReadCpuTime = std::function<std::optional<Nanos>(ThreadId)>;

// Runs on the drain thread after each pass. A job that only trains is always in a step, and is never read.
class GapSampler {
 public:
  GapSampler(RunLines& lines, ReadStacks read_stacks, std::function<bool(ThreadId)> is_inside_op,
             ReadCpuTime read_cpu_time)
      : lines_(lines),
        read_stacks_(std::move(read_stacks)),
        is_inside_op_(std::move(is_inside_op)),
        read_cpu_time_(std::move(read_cpu_time)) {}

  void sample(const Assembler::OpenSteps& steps, Nanos now);

 private:
  bool is_running(const ThreadStack& stack, Nanos time, std::map<ThreadId, Nanos>& cpu_times) const;

  RunLines& lines_;
  ReadStacks read_stacks_;
  std::function<bool(ThreadId)> is_inside_op_;
  // This callback may be empty.
  ReadCpuTime read_cpu_time_;
  // As of the last sample.
  std::map<ThreadId, Nanos> cpu_times_;
  Nanos last_ = 0;
  Nanos due_ = 0;
};

// Samples the calling thread until the drain thread starts, since a job may prepare its data for long before
// it runs any op. Its own thread ends before a fork, so that a process which only imports torch forks as it
// would without otelprof. A process has one at a time, and one global mutex guards starting and stopping it.
class EarlySampler {
 public:
  EarlySampler() = default;
  ~EarlySampler() { stop(); }
  EarlySampler(const EarlySampler&) = delete;
  EarlySampler& operator=(const EarlySampler&) = delete;

  // Does nothing after a stop.
  void start(ReadStacks read_stacks);
  // Only the first call gives the samples.
  std::optional<SampleLog> stop();

 private:
  static std::mutex& process_mutex();
  void run(const ReadStacks& read_stacks, uint64_t thread);
  void end_thread() { stop_thread(thread_, mutex_, stopping_, stop_requested_); }

  std::mutex mutex_;
  std::condition_variable stop_requested_;
  bool stopping_ = false;
  std::optional<SampleLog> log_;
  std::unique_ptr<Thread> thread_;
};

}  // namespace otelprof
