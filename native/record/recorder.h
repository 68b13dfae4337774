// Any thread calls `emit`, which takes no lock and allocates nothing. One thread at a time calls
// `drain`. A thread claims a buffer with its first event and gives it up when it exits; the drain frees
// the buffer once it has read it to the end.
#pragma once

#include <pthread.h>

#include <array>
#include <atomic>
#include <mutex>
#include <optional>
#include <string_view>
#include <vector>

#include "record/ring.h"

namespace otelprof {

template <class T, class... Others>
inline constexpr bool kIsOneOf = (std::is_same_v<T, Others> || ...);

class Recorder {
 public:
  static constexpr size_t kMaxThreads = 1024;

  // The process's recorder. It is never destroyed, because torch may end a range at any time, even
  // after a stop or during exit. A forked child gets a new one.
  static Recorder& instance();

  template <class T>
  static void emit(const T& event, std::string_view text = {}) {
    ThreadBuffer* buffer = own_buffer != nullptr ? own_buffer : instance().claim_buffer();
    constexpr bool kEssential = !kIsOneOf<T, RangeBegin, RangeEnd, OpDescription, ModuleClass, CallSite,
                                          Allocation, Free, DeviceWait>;
    if (buffer != nullptr && buffer->is_deferring) [[unlikely]] {
      write_deferred(*buffer);
    }
    if (buffer == nullptr ||
        !buffer->ring.write(event, text.substr(0, Ring::kMaxText), kEssential, ticks_now())) [[unlikely]] {
      instance().dropped_.fetch_add(1, std::memory_order_relaxed);
    }
  }

  // Keeps the event, with the present time, until the thread emits another. A later call replaces it.
  static void defer(const RepeatedCalls& event) {
    if (ThreadBuffer* buffer = own_buffer) {
      buffer->is_in_repeated_call.store(false, std::memory_order_relaxed);
      buffer->is_deferring = true;
      buffer->deferred = event;
      buffer->deferred_at = event.count != 0 ? ticks_now() : 0;
    }
  }
  // For a thread that is deferring. The call lasts until the next `defer`.
  static void begin_repeated_call() {
    own_buffer->is_in_repeated_call.store(true, std::memory_order_release);
  }
  bool is_in_repeated_call(ThreadId thread);
  static bool is_deferring() { return own_buffer != nullptr && own_buffer->is_deferring; }

  // Calls `sink.on(stamp, event)` for everything recorded up to the scale's latest reading, in order
  // of time across threads. Whatever happened before an event was published before it, so a range's
  // begin always comes ahead of its end on another thread.
  template <class Sink>
  void drain(const TickScale& scale, Sink& sink) {
    const Ticks horizon = scale.latest().ticks;
    find_busy_buffers(sink, scale);
    for (ThreadBuffer* buffer : busy_) {
      // A record that the last pass saw is older than this pass. If its count says otherwise, the counter has
      // restarted, and waiting for it to reach that count would block the ring.
      for (const RecordHeader* record = buffer->ring.peek();
           buffer->unread_since && record != nullptr && record->ticks > horizon;
           record = buffer->ring.peek()) {
        deliver(*buffer, *record, *buffer->unread_since, sink);
      }
    }
    for (auto next = oldest_buffer(horizon); next.first != nullptr; next = oldest_buffer(horizon)) {
      const auto [buffer, until] = next;
      for (const RecordHeader* record = buffer->ring.peek(); record != nullptr && record->ticks <= until;
           record = buffer->ring.peek()) {
        deliver(*buffer, *record, scale.time_of(record->ticks), sink);
      }
    }
    for (ThreadBuffer* buffer : busy_) {
      buffer->unread_since =
          buffer->ring.peek() != nullptr ? std::optional(scale.previous().time) : std::nullopt;
    }
  }

  // Forgets what is unread, and what was dropped.
  void discard();
  uint64_t take_dropped() { return dropped_.exchange(0, std::memory_order_relaxed); }

  // Lets other threads ask about this one's thread-local `state` for as long as it lives.
  static void share_thread_state(const void* state);
  bool ask_thread_state(ThreadId thread, bool (*question)(const void*));

 private:
  struct ThreadBuffer {
    enum class State : uint8_t { Unused, Live, Exited };
    // Only the writing thread uses the deferred event, its time and its flag.
    bool is_deferring = false;
    RepeatedCalls deferred;
    Ticks deferred_at = 0;
    std::atomic<bool> is_in_repeated_call = false;
    Ring ring;
    ThreadId thread = 0;
    uint32_t handle = 0;
    // Set if the last pass left a record unread: the time at which that pass's interval began.
    std::optional<Nanos> unread_since;
    std::atomic<State> state = State::Unused;
    std::atomic<const void*> shared_state = nullptr;
  };

  Recorder();
  ThreadBuffer* claim_buffer();
  static void write_deferred(ThreadBuffer& buffer);
  void free_buffer(size_t slot);
  std::pair<ThreadBuffer*, Ticks> oldest_buffer(Ticks horizon);
  static void on_thread_exit(void* buffer);

  template <class Sink>
  static void deliver(ThreadBuffer& buffer, const RecordHeader& record, Nanos time, Sink& sink) {
    // Popped first, so that a record on which the sink throws is not read again. It stays valid until the
    // next `peek`.
    buffer.ring.pop(record);
    decode(record, [&](const auto& event, std::string_view text) {
      sink.on(Stamp{time, buffer.thread, text}, event);
    });
  }

  template <class Sink>
  void find_busy_buffers(Sink& sink, const TickScale& scale) {
    busy_.clear();
    claimed_.for_each_taken([&](size_t slot) {
      ThreadBuffer& buffer = buffers_[slot];
      const ThreadBuffer::State state = buffer.state.load(std::memory_order_acquire);
      if (const RecordHeader* first = state != ThreadBuffer::State::Unused ? buffer.ring.peek() : nullptr) {
        const Nanos time = scale.time_of(std::min(first->ticks, scale.latest().ticks));
        sink.on(Stamp{time, buffer.thread, {}}, ThreadSeen{buffer.handle});
        busy_.push_back(&buffer);
      } else if (state == ThreadBuffer::State::Exited) {
        sink.on(Stamp{scale.latest().time, buffer.thread, {}}, ThreadExit{});
        free_buffer(slot);
      }
    });
  }

  static inline constinit thread_local ThreadBuffer* own_buffer = nullptr;

  BlockPool pool_;
  std::array<ThreadBuffer, kMaxThreads> buffers_;
  FreeSet<kMaxThreads> claimed_;
  std::vector<ThreadBuffer*> busy_;
  std::atomic<uint64_t> dropped_ = 0;
  pthread_key_t exit_key_{};
  // Keeps a thread from exiting while another reads its shared state.
  std::mutex exit_mutex_;
};

}  // namespace otelprof
