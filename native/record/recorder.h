// Any thread calls `emit`, which takes no lock and allocates nothing. One thread at a time calls
// `drain`. A thread claims a lane with its first event and gives it up when it exits; the drain frees
// the lane once it has read it to the end.
#pragma once

#include <pthread.h>

#include <array>
#include <atomic>
#include <mutex>
#include <string_view>
#include <vector>

#include "record/clock.h"
#include "record/events.h"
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
    Lane* lane = shortcut().load(std::memory_order_acquire);
    if (lane == nullptr || lane->owner.load(std::memory_order_relaxed) != this_thread()) [[unlikely]] {
      lane = find_lane();
    }
    constexpr bool kEssential =
        !kIsOneOf<T, RangeBegin, RangeEnd, OpDescription, ModuleClass, CallSite, Allocation, Free>;
    if (lane == nullptr || !lane->ring.write(event, text.substr(0, Ring::kMaxText), kEssential))
        [[unlikely]] {
      instance().dropped_.fetch_add(1, std::memory_order_relaxed);
    }
  }

  // Calls `sink.on(stamp, event)` for everything recorded up to the scale's latest anchor, in order
  // of time across threads. Whatever happened before an event was published before it, so a range's
  // begin always comes ahead of its end on another thread.
  template <class Sink>
  void drain(const TickScale& scale, Sink& sink) {
    const Ticks horizon = scale.latest().ticks;
    find_busy_lanes(sink, scale);
    while (true) {
      const auto [lane, until] = oldest_lane(horizon);
      if (lane == nullptr) {
        return;
      }
      for (const RecordHeader* record = lane->ring.peek(); record != nullptr && record->ticks <= until;
           record = lane->ring.peek()) {
        // Popped first, so that a record on which the sink throws is not read again. It stays valid until the
        // next `peek`.
        lane->ring.pop(*record);
        decode(*record, [&](const auto& event, std::string_view text) {
          sink.on(Stamp{scale.time_of(record->ticks), lane->thread, text}, event);
        });
      }
    }
  }

  // Forgets what is unread, and what was dropped.
  void discard();
  uint64_t take_dropped() { return dropped_.exchange(0, std::memory_order_relaxed); }

  // Lets other threads ask about this one's thread-local `state` for as long as it lives.
  static void share_thread_state(const void* state);
  bool ask_thread_state(ThreadId thread, bool (*question)(const void*));

 private:
  struct Lane {
    enum class State : uint8_t { Unused, Live, Exited };
    Ring ring;
    ThreadId thread = 0;
    uint32_t handle = 0;
    std::atomic<uintptr_t> owner = 0;
    std::atomic<State> state = State::Unused;
    std::atomic<const void*> shared_state = nullptr;
  };

  static uintptr_t this_thread() {
#if defined(__x86_64__)
    uintptr_t pointer = 0;
    asm("mov %%fs:0, %0" : "=r"(pointer));
    return pointer;
#else
    return pthread_self();
#endif
  }

  // In a shared library, reading a thread-local is a call, and as dear as writing the record. So threads look
  // here first. Those whose place is taken go the long way.
  static std::atomic<Lane*>& shortcut() { return shortcuts[(this_thread() * 0x9E3779B97F4A7C15) >> 58U]; }
  static Lane* find_lane();

  Recorder();
  Lane* claim_lane();
  void free_lane(size_t slot);
  std::pair<Lane*, Ticks> oldest_lane(Ticks horizon);
  static void on_thread_exit(void* lane);

  template <class Sink>
  void find_busy_lanes(Sink& sink, const TickScale& scale) {
    busy_.clear();
    claimed_.for_each_taken([&](size_t slot) {
      Lane& lane = lanes_[slot];
      const Lane::State state = lane.state.load(std::memory_order_acquire);
      if (const RecordHeader* first = state != Lane::State::Unused ? lane.ring.peek() : nullptr) {
        sink.on(Stamp{scale.time_of(first->ticks), lane.thread, {}}, ThreadSeen{lane.handle});
        busy_.push_back(&lane);
      } else if (state == Lane::State::Exited) {
        sink.on(Stamp{scale.latest().time, lane.thread, {}}, ThreadExit{});
        free_lane(slot);
      }
    });
  }

  static inline constinit thread_local Lane* own_lane = nullptr;
  static inline constinit std::array<std::atomic<Lane*>, 64> shortcuts{};

  BlockPool pool_;
  std::array<Lane, kMaxThreads> lanes_;
  FreeSet<kMaxThreads> claimed_;
  std::vector<Lane*> busy_;
  std::atomic<uint64_t> dropped_ = 0;
  pthread_key_t exit_key_{};
  // Keeps a thread from exiting while another reads its shared state.
  std::mutex exit_mutex_;
};

}  // namespace otelprof
