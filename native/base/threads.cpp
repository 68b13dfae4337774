#include "base/threads.h"

#include <atomic>
#include <csignal>
#include <system_error>
#include <utility>

#include "base/clock.h"

namespace otelprof {
namespace {

std::atomic<Nanos> own_threads_cpu = 0;

}  // namespace

void OwnThreadCpu::count() {
  const Nanos spent = thread_cpu_time();
  own_threads_cpu += spent - std::exchange(counted_, spent);
}

Nanos OwnThreadCpu::total() { return own_threads_cpu; }

Thread::Thread(const char* name, std::function<void()> body, size_t stack_bytes)
    : name_(name), body_(std::move(body)) {
  const auto run = [](void* self) -> void* {
    const Thread& thread = *static_cast<Thread*>(self);
    pthread_setname_np(pthread_self(), thread.name_);
    thread.body_();
    return nullptr;
  };
  sigset_t all;
  sigset_t before;
  sigfillset(&all);
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, stack_bytes);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  int error = pthread_create(&handle_, &attributes, run, this);
  if (error == EINVAL) {
    // The program's thread-local variables are kept on the stack, and do not fit.
    error = pthread_create(&handle_, nullptr, run, this);
  }
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  pthread_attr_destroy(&attributes);
  if (error != 0) {
    throw std::system_error(error, std::generic_category(), "cannot start a thread");
  }
}

void stop_thread(std::unique_ptr<Thread>& running, std::mutex& mutex, bool& stopping,
                 std::condition_variable& requested) {
  std::unique_lock lock(mutex);
  stopping = true;
  const std::unique_ptr<Thread> thread = std::move(running);
  lock.unlock();
  requested.notify_one();
}

}  // namespace otelprof
