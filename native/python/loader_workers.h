// The worker processes of the job's `DataLoader`s. Their stacks are read from outside, through the kernel, so
// nothing of otelprof's runs in them. A system that forbids this gives no stacks.
#pragma once

#include <sys/types.h>

#include <deque>
#include <mutex>
#include <optional>

#include "python/layout.h"

namespace otelprof::python {

// A job's thread adds workers, and the drain thread takes them in turn.
class LoaderWorkers {
 public:
  struct Worker {
    layout::Process process;
    // Of its main thread.
    const void* state = nullptr;
    // It is on a core, or waits for one.
    bool is_running = false;
    bool is_forked = false;
  };

  // For the thread that has started it, with the GIL.
  void add(pid_t pid, bool is_forked);
  std::optional<Worker> next();
  size_t size();

 private:
  struct Known {
    pid_t pid = 0;
    const void* state = nullptr;
    // Unknown until a process that was not forked has loaded Python.
    std::optional<ptrdiff_t> slide;
    bool is_forked = false;
  };

  std::optional<Known> take();
  void put(const Known& worker);

  // It is never held for long.
  std::mutex mutex_;
  std::deque<Known> known_;
};

}  // namespace otelprof::python
