#pragma once

#include <pthread.h>

#include <condition_variable>
#include <csignal>
#include <memory>
#include <mutex>
#include <thread>

namespace otelprof {

// The thread blocks all signals from its start, so it never takes one that was meant for the job.
template <class Body>
std::thread start_thread(const char* name, Body body) {
  sigset_t all;
  sigset_t before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  const auto restore = [](sigset_t* mask) { pthread_sigmask(SIG_SETMASK, mask, nullptr); };
  const std::unique_ptr<sigset_t, decltype(restore)> restorer(&before, restore);
  return std::thread([name, body = std::move(body)] {
    pthread_setname_np(pthread_self(), name);
    body();
  });
}

// Sets the flag that the thread waits for, wakes it, and waits until it has ended. Any thread may call this.
inline void stop_thread(std::thread& running, std::mutex& mutex, bool& stopping,
                        std::condition_variable& requested) {
  std::unique_lock lock(mutex);
  stopping = true;
  std::thread thread = std::move(running);
  lock.unlock();
  requested.notify_one();
  if (thread.joinable()) {
    thread.join();
  }
}

}  // namespace otelprof
