#pragma once

#include <pthread.h>

#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>

#include "base/time.h"

namespace otelprof {

// A thread that blocks all signals from its start, so it never takes one that was meant for the job.
//
// `ulimit -v` counts a thread's stack, and the 64 MiB that glibc reserves when a thread first allocates or
// frees. A `std::thread` has a stack of 8 MiB, and always frees.
class Thread {
 public:
  static constexpr size_t kSmallStack = size_t{1} << 20U;

  // Throws `std::system_error`. `name` is a literal.
  Thread(const char* name, std::function<void()> body, size_t stack_bytes = kSmallStack);
  // Waits for it to end. An owner that must not wait leaks the object.
  ~Thread() { pthread_join(handle_, nullptr); }
  Thread(const Thread&) = delete;
  Thread& operator=(const Thread&) = delete;

 private:
  const char* name_;
  std::function<void()> body_;
  pthread_t handle_{};
};

// Each of otelprof's threads keeps one of these, and calls `count` now and then.
class OwnThreadCpu {
 public:
  void count();
  // What all such threads of the process have counted.
  static Nanos total();

 private:
  Nanos counted_ = 0;
};

// Sets the flag that the thread waits for, wakes it, and waits until it has ended. Any thread may call this.
void stop_thread(std::unique_ptr<Thread>& running, std::mutex& mutex, bool& stopping,
                 std::condition_variable& requested);

}  // namespace otelprof
