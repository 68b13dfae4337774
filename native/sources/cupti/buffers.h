// The buffers that CUPTI writes records into. CUPTI calls in on any thread, under its own locks, so the
// callbacks only move pointers and no CUPTI call is made under `mutex_`.
#pragma once

#include <array>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <vector>

#include "base/clock.h"

namespace otelprof::cupti {

class Buffers {
 public:
  static constexpr size_t kCount = 128;
  static constexpr size_t kBytes = size_t{256} << 10U;

  // Never destroyed: CUPTI keeps buffers, and its callbacks, beyond any stop.
  static Buffers& instance();
  static void on_requested(uint8_t** buffer, size_t* size, size_t* max_records);
  static void on_completed(void* context, uint32_t stream, uint8_t* buffer, size_t size, size_t used);

  // The used part of each. They go back with `give_back`.
  std::vector<std::span<uint8_t>> take_completed();
  void give_back(const uint8_t* buffer);

  // When CUPTI asked for the oldest buffer that it still has.
  std::optional<Ticks> oldest_lent();
  // CUPTI will return what it has to another tool, or never.
  void write_off_lent();
  uint64_t take_thrown_away();

 private:
  enum class State : uint8_t { Free, Lent, WrittenOff, Completed, Reading };
  struct Slot {
    State state = State::Free;
    Ticks lent_at = 0;
    size_t used = 0;
  };
  // Beyond the pool. What CUPTI writes there is thrown away, because some releases crash if refused a buffer.
  static constexpr size_t kSpares = 64;

  Slot* slot_of(const uint8_t* buffer);

  std::mutex mutex_;
  std::array<Slot, kCount + kSpares> slots_;
  // Resident only as used.
  uint8_t* memory_ = std::allocator<uint8_t>().allocate((kCount + kSpares) * kBytes);
  uint64_t thrown_away_ = 0;
};

}  // namespace otelprof::cupti
