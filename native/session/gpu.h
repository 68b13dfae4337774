// A session's GPU side. CUPTI calls can wait on the driver, so the drain thread makes none: it only takes
// what a worker thread has collected. Job threads switch tracing at a step boundary, so that it is in force
// for the first launch, unless that would mean waiting for the worker.
//
// `switching_` guards the state of tracing, and `collecting_` its flushes; whoever needs both takes them in
// that order. `mutex_` guards what is handed over, and nothing waits under it.
#pragma once

#include <atomic>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "sources/cupti/event_timer.h"
#include "sources/cupti/tracing.h"

namespace otelprof {

class Gpu : public std::enable_shared_from_this<Gpu> {
 public:
  struct Results {
    cupti::Batch batch;
    // No launch before this has a record still to come.
    Ticks delivered = 0;
    // Spent on the job's threads.
    Nanos cost = 0;
    std::vector<std::string> warnings;
  };

  Gpu(const OtelprofProbe& probe, bool capture) : probe_(probe), capture_(capture) {}

  // Once torch has initialised CUDA, on that thread.
  void attach();
  // Around a profiler of torch's own.
  void torch_profiler_starts();
  void torch_profiler_stopped();

  // The tracker calls these, under its lock.
  void want(bool tracing);
  void step_boundary(StepId ends, StepId begins);

  // For the drain thread.
  static void leave_calls_to_worker();
  Results take_results();

  // Collects what is left, unless the driver hangs.
  void stop();

 private:
  template <class Action>
  void guarded(Action action);
  void fail(const std::exception& error);
  void warn(const cupti::Unavailable& why);
  void claim();
  void apply();
  [[nodiscard]] bool is_flush_late() const;
  void collect(bool forced);
  void apply_and_flush(bool last);
  void work();
  void start_worker_once();
  void read_memory(int device);

  const OtelprofProbe& probe_;
  const bool capture_;
  std::atomic<bool> attached_ = false;
  std::atomic<bool> closed_ = false;
  std::optional<cupti::Driver> driver_;
  std::optional<cupti::EventTimer> timer_;
  std::vector<uint64_t> capacities_;

  std::mutex switching_;
  std::mutex collecting_;
  std::optional<cupti::Library> library_;
  std::optional<cupti::Tracing> tracing_;
  std::atomic<bool> wanted_ = false;
  // CUPTI's callbacks are ours.
  std::atomic<bool> claimed_ = false;
  std::atomic<bool> on_ = false;
  std::atomic<Nanos> last_on_ = 0;
  // 0 between flushes.
  std::atomic<Nanos> flushing_since_ = 0;
  std::atomic<bool> claim_at_next_boundary_ = false;
  bool torch_profiler_running_ = false;
  int failed_claims_ = 0;
  bool failed_ = false;

  std::mutex mutex_;
  std::condition_variable changed_;
  Results results_;
  bool warned_ = false;
  bool stopping_ = false;
  bool stopped_ = false;
  std::thread worker_;
};

}  // namespace otelprof
