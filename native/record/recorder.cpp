#include "record/recorder.h"

#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <utility>

namespace otelprof {
namespace {

struct IgnoreEvents {
  template <class T>
  void on(const Stamp& /*stamp*/, const T& /*event*/) {}
};

}  // namespace

Recorder& Recorder::instance() {
  static Recorder* recorder = [] {
    pthread_atfork(nullptr, nullptr, [] {
      // The parent's rings may be half written by threads that do not exist here.
      pthread_key_delete(recorder->exit_key_);
      own_buffer = nullptr;
      recorder = new Recorder;
    });
    return new Recorder;
  }();
  return *recorder;
}

Recorder::Recorder() { pthread_key_create(&exit_key_, on_thread_exit); }

Recorder::ThreadBuffer* Recorder::claim_buffer() {
  const size_t slot = claimed_.take();
  if (slot == FreeSet<kMaxThreads>::kNone) {
    return nullptr;
  }
  ThreadBuffer& buffer = buffers_[slot];
  if (!buffer.ring.open(pool_)) {
    claimed_.give_back(slot);
    return nullptr;
  }
  buffer.thread = static_cast<ThreadId>(syscall(SYS_gettid));
  buffer.handle = static_cast<uint32_t>(pthread_self());
  buffer.state.store(ThreadBuffer::State::Live, std::memory_order_release);
  pthread_setspecific(exit_key_, &buffer);
  own_buffer = &buffer;
  return &buffer;
}

void Recorder::write_deferred(ThreadBuffer& buffer) {
  if (std::exchange(buffer.is_deferring, false) && buffer.deferred.count != 0 &&
      !buffer.ring.write(buffer.deferred, {}, true, buffer.deferred_at)) {
    instance().dropped_.fetch_add(1, std::memory_order_relaxed);
  }
}

void Recorder::on_thread_exit(void* buffer) {
  write_deferred(*static_cast<ThreadBuffer*>(buffer));
  const std::scoped_lock lock(instance().exit_mutex_);
  own_buffer = nullptr;
  static_cast<ThreadBuffer*>(buffer)->shared_state = nullptr;
  static_cast<ThreadBuffer*>(buffer)->is_in_repeated_call = false;
  static_cast<ThreadBuffer*>(buffer)->state.store(ThreadBuffer::State::Exited, std::memory_order_release);
}

void Recorder::free_buffer(size_t slot) {
  buffers_[slot].ring.close();
  buffers_[slot].state.store(ThreadBuffer::State::Unused, std::memory_order_relaxed);
  claimed_.give_back(slot);
}

// The buffer with the oldest record, and the time up to which it stays the oldest.
std::pair<Recorder::ThreadBuffer*, Ticks> Recorder::oldest_buffer(Ticks horizon) {
  ThreadBuffer* oldest = nullptr;
  Ticks first = horizon;
  Ticks second = horizon;
  for (ThreadBuffer* buffer : busy_) {
    const RecordHeader* record = buffer->ring.peek();
    if (record == nullptr) {
      continue;
    }
    if (record->ticks <= first) {
      second = std::exchange(first, record->ticks);
      oldest = buffer;
    } else {
      second = std::min(second, record->ticks);
    }
  }
  return {oldest, second};
}

void Recorder::discard() {
  IgnoreEvents sink;
  drain(TickScale(ClockReading::now()), sink);
  take_dropped();
}

void Recorder::share_thread_state(const void* state) {
  if (own_buffer != nullptr) {
    own_buffer->shared_state.store(state, std::memory_order_release);
  }
}

bool Recorder::is_in_repeated_call(ThreadId thread) {
  bool answer = false;
  claimed_.for_each_taken([&](size_t slot) {
    const ThreadBuffer& buffer = buffers_[slot];
    answer =
        answer || (buffer.is_in_repeated_call.load(std::memory_order_acquire) && buffer.thread == thread);
  });
  return answer;
}

bool Recorder::ask_thread_state(ThreadId thread, bool (*question)(const void*)) {
  const std::scoped_lock lock(exit_mutex_);
  bool answer = false;
  claimed_.for_each_taken([&](size_t slot) {
    const void* state = buffers_[slot].shared_state.load(std::memory_order_acquire);
    answer = answer || (state != nullptr && buffers_[slot].thread == thread && question(state));
  });
  return answer;
}

}  // namespace otelprof
