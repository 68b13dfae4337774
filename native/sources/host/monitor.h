// Reads Linux's counters for the threads that run steps. It has a thread of its own, with a table of file
// descriptors of its own, so the job neither sees its files nor can close them. One mutex guards what the two
// sides share, and no file is read under it. The thread never allocates: see `Thread`.
#pragma once

#include <condition_variable>
#include <map>
#include <mutex>
#include <string>

#include "base/threads.h"
#include "record/events.h"
#include "sources/host/thread_history.h"

namespace otelprof {

struct HostOptions {
  // The control group's `cpu.stat`, if it has one.
  std::string cpu_statistics;
  // A thread that waits on a futex between these addresses is waiting for the GIL.
  uintptr_t gil_from = 0;
  uintptr_t gil_to = 0;
  // CRIU restores one table for all threads. Without this, each file is open only while it is read.
  bool has_own_descriptors = true;
};

class HostMonitor {
 public:
  static constexpr size_t kMaxThreads = 8;
  // 0 where there is none.
  using Threads = std::array<ThreadId, kMaxThreads>;

  explicit HostMonitor(HostOptions options) : options_(std::move(options)) {}
  ~HostMonitor() { stop(); }
  HostMonitor(const HostMonitor&) = delete;
  HostMonitor& operator=(const HostMonitor&) = delete;

  // Does nothing if it has been started before.
  void start();
  // Takes a last reading first.
  void stop();

  // One thread at a time calls these three. A thread is watched until it has not been named for a while.
  void watch(ThreadId thread, Nanos now);
  // Takes in the readings since the last call.
  void collect(Nanos now);
  [[nodiscard]] HostUse between(ThreadId thread, Nanos start, Nanos end) const;

  HostMemory memory();

 private:
  struct Watched {
    Nanos named_at = 0;
    ThreadHistory history;
  };

  void run();

  const HostOptions options_;
  std::map<ThreadId, Watched> watched_;
  std::mutex mutex_;
  std::condition_variable stop_requested_;
  bool stopping_ = false;
  Threads threads_{};
  // The counters are cumulative, so a reading that finds no room is made up for by the next.
  std::array<std::pair<ThreadId, ThreadReading>, 64 * kMaxThreads> unread_{};
  size_t unread_count_ = 0;
  HostMemory memory_;
  std::unique_ptr<Thread> thread_;
};

}  // namespace otelprof
