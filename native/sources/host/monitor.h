// Reads Linux's counters for the threads that run steps. It has a thread of its own, with a table of file
// descriptors of its own, so the job neither sees its files nor can close them. One mutex guards what the two
// sides share, and no file is read under it.
#pragma once

#include <condition_variable>
#include <map>
#include <mutex>
#include <string>
#include <thread>

#include "record/events.h"
#include "sources/host/thread_history.h"

namespace otelprof {

struct HostOptions {
  // The control group's `cpu.stat`, if it has one.
  std::string cpu_statistics;
  // A thread that waits on a futex between these addresses is waiting for the GIL.
  uintptr_t gil_from = 0;
  uintptr_t gil_to = 0;
};

class HostMonitor {
 public:
  explicit HostMonitor(HostOptions options) : options_(std::move(options)) {}
  ~HostMonitor() { stop(); }
  HostMonitor(const HostMonitor&) = delete;
  HostMonitor& operator=(const HostMonitor&) = delete;

  // Does nothing if it has been started before.
  void start();
  // Takes a last reading first.
  void stop();

  // A thread is watched until it has not been named for a while.
  void watch(ThreadId thread, Nanos now);
  HostUse between(ThreadId thread, Nanos start, Nanos end);
  HostMemory memory();

 private:
  struct Watched {
    Nanos named_at = 0;
    ThreadHistory history;
  };

  void run();

  const HostOptions options_;
  std::mutex mutex_;
  std::condition_variable stop_requested_;
  bool stopping_ = false;
  std::map<ThreadId, Watched> threads_;
  HostMemory memory_;
  std::thread thread_;
};

}  // namespace otelprof
