// A converter, the thread that publishes its results, and the lock that guards both. It takes recorded
// profiles; an `Engine` adds the live job. Nothing that holds the lock takes the GIL or waits for the
// exporter. `announce` takes no lock, and speaks to the thread through atomics.
#pragma once

#include <atomic>
#include <condition_variable>
#include <map>
#include <memory>
#include <mutex>
#include <string>

#include "base/threads.h"
#include "session/publisher.h"
#include "sources/kineto/player.h"

namespace otelprof {

// A recorded profile that is being converted. It has its own assembler, since live steps may be open
// meanwhile.
struct Replay {
  Replay(const std::shared_ptr<const kineto::Profile>& profile, const SpanContext& parent,
         const StepRanges& step_ranges, std::function<void(Step&)> on_finished);

  Losses losses;
  kineto::Player player;
  Assembler assembler;
};

// What the program is about to do without stopping otelprof, as by `exec` or `_exit`.
enum class Departure : uint8_t { None, Finishes, Dies };

class Pipeline {
 public:
  Pipeline(const ConvertOptions& options, ExporterCommand exporter, std::shared_ptr<Planner> planner,
           CostModel costs, Counting counting);
  virtual ~Pipeline() { Pipeline::stop(); }
  Pipeline(const Pipeline&) = delete;
  Pipeline& operator=(const Pipeline&) = delete;

  // Each of these is as in `Publisher`.
  std::shared_ptr<Channel> channel();
  void describe(std::string job);
  void start_exporter();
  bool publish();
  // After `stop`.
  bool close(bool may_leave_early);

  // Starts the thread, unless it runs already.
  virtual void wake();
  virtual void stop();
  // Has the thread publish every step that has ended, and waits until an exporter can read them. False if
  // that takes over `longest`. Recording goes on, and `None` takes a departure back. One thread at a time
  // calls.
  bool announce(Departure departure, Nanos longest);
  Snapshot snapshot();
  // Counts on from where another pipeline stopped.
  void resume(const Snapshot& earlier);
  // For what Python's part of otelprof costs the job, and loses. The labels are literals.
  void charge(Nanos cost);
  void count_loss(std::string_view what, std::string_view reason);

  // The replay must not outlive the pipeline. One thread at a time calls `replay_step`.
  std::unique_ptr<Replay> replay(const std::shared_ptr<const kineto::Profile>& profile,
                                 const SpanContext& parent);
  // False once there is none left.
  bool replay_step(Replay& replay);

 protected:
  // These run under the lock. The thread calls `work` every 10 ms, and once more at the stop.
  virtual void work(bool /*last*/) {}
  virtual void catch_up() {}
  // Converts every step that has ended. If the program `finishes`, so has its window.
  virtual void settle(bool /*finishes*/) {}
  virtual void give_up() {}
  virtual bool has_stalled_step() { return false; }
  virtual HostMemory host_memory() { return {}; }
  // For a replayed step that its profiler did not number.
  virtual int64_t number_for(std::string_view name) { return replayed_steps_[std::string(name)]++; }

  const Counting counting_;
  std::shared_ptr<Planner> planner_;
  std::mutex mutex_;
  Converter converter_;
  Publisher publisher_;

 private:
  void run();
  void flush_and_terminate();
  void answer(std::unique_lock<std::mutex>& lock, uint64_t announcement);
  uint64_t steps_cut_off();
  template <class Action>
  void contained(Action action);
  Snapshot take_snapshot();

  std::map<std::string, uint64_t> earlier_failed_allocations_;
  // Of earlier sessions, or of the process that forked this one.
  const Nanos earlier_threads_cpu_ = OwnThreadCpu::total();
  SortedMap<int64_t> replayed_steps_;
  std::condition_variable stop_requested_;
  bool stopping_ = false;
  std::atomic<bool> is_running_ = false;
  std::atomic<Departure> departure_ = Departure::None;
  // Counts of the calls of `announce`.
  std::atomic<uint64_t> announced_ = 0;
  std::atomic<uint64_t> answered_ = 0;
  int faults_in_a_row_ = 0;
  bool has_warned_ = false;
  std::string fatal_fault_;
  std::unique_ptr<Thread> thread_;
};

}  // namespace otelprof
