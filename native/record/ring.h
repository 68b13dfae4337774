// A ring belongs to one writing thread and is read by the drain thread, with no lock. It is a chain
// of blocks that circulate through a pool shared by all rings, so one busy thread can burst into the
// whole pool while a hundred quiet ones hold a block each.
#pragma once

#include <array>
#include <atomic>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <string_view>
#include <type_traits>

#include "base/clock.h"
#include "record/events.h"

namespace otelprof {

// Hands out the lowest free index, which keeps the memory in use small and warm.
template <size_t Count>
class FreeSet {
 public:
  static constexpr size_t kNone = Count;

  size_t take(size_t limit = Count) {
    for (size_t word = 0; word < limit / 64; ++word) {
      uint64_t taken = taken_[word].load(std::memory_order_relaxed);
      while (~taken != 0) {
        const auto bit = static_cast<size_t>(std::countr_one(taken));
        if (taken_[word].compare_exchange_weak(taken, taken | (1ULL << bit), std::memory_order_acquire)) {
          return (word * 64) + bit;
        }
      }
    }
    return kNone;
  }

  void give_back(size_t slot) {
    taken_[slot / 64].fetch_and(~(1ULL << (slot % 64)), std::memory_order_release);
  }

  template <class Visit>
  void for_each_taken(Visit visit) const {
    for (size_t word = 0; word < taken_.size(); ++word) {
      for (uint64_t bits = taken_[word].load(std::memory_order_acquire); bits != 0; bits &= bits - 1) {
        visit((word * 64) + static_cast<size_t>(std::countr_zero(bits)));
      }
    }
  }

 private:
  std::array<std::atomic<uint64_t>, Count / 64> taken_{};
};

struct RecordHeader {
  Ticks ticks;
  uint16_t type;
  uint16_t size;
  uint32_t text_size;
};

struct Block {
  static constexpr size_t kBytes = (size_t{16} * 1024) - 64;
  alignas(64) std::atomic<uint32_t> written;
  std::atomic<Block*> next;
  alignas(64) std::array<char, kBytes> bytes;
};

class BlockPool {
 public:
  static constexpr size_t kBlocks = 1536;
  // Reserved for step boundaries, so that a flood of ops cannot make a step go uncounted.
  static constexpr size_t kReserved = 128;

  BlockPool();
  ~BlockPool();
  BlockPool(const BlockPool&) = delete;
  BlockPool& operator=(const BlockPool&) = delete;

  Block* take(bool essential);
  void give_back(Block* block) { free_.give_back(static_cast<size_t>(block - blocks_)); }

 private:
  Block* blocks_;
  FreeSet<kBlocks> free_;
};

template <class T, size_t Index = 0>
constexpr uint16_t event_type() {
  if constexpr (std::is_same_v<T, std::variant_alternative_t<Index, Event>>) {
    return Index;
  } else {
    return event_type<T, Index + 1>();
  }
}

class Ring {
 public:
  static constexpr size_t kMaxText = Block::kBytes - 256;

  // Writer's side.
  bool open(BlockPool& pool);

  template <class T>
  bool write(const T& event, std::string_view text, bool essential, Ticks ticks) {
    static_assert(std::is_trivially_copyable_v<T>);
    const size_t size = record_size<T>(text);
    if (used_ + size > Block::kBytes) [[unlikely]] {
      if (!grow(essential, ticks)) {
        return false;
      }
    }
    append(event, text, size, ticks);
    return true;
  }

  // Reader's side. `peek` gives the oldest unread record, or null.
  const RecordHeader* peek() {
    return read_ < readable_ || refill() ? reinterpret_cast<const RecordHeader*>(&reading_->bytes[read_])
                                         : nullptr;
  }
  void pop(const RecordHeader& record) { read_ += record.size; }
  void close();

 private:
  template <class T>
  static size_t record_size(std::string_view text) {
    return (sizeof(RecordHeader) + sizeof(T) + text.size() + 7) & ~size_t{7};
  }

  template <class T>
  void append(const T& event, std::string_view text, size_t size, Ticks ticks) {
    char* out = &writing_->bytes[used_];
    const RecordHeader header{ticks, event_type<T>(), static_cast<uint16_t>(size),
                              static_cast<uint32_t>(text.size())};
    std::memcpy(out, &header, sizeof header);
    std::memcpy(out + sizeof header, &event, sizeof event);
    text.copy(out + sizeof header + sizeof event, text.size());
    used_ += size;
    writing_->written.store(static_cast<uint32_t>(used_), std::memory_order_release);
  }

  bool grow(bool essential, Ticks ticks);
  bool refill();

  alignas(64) BlockPool* pool_ = nullptr;
  Block* writing_ = nullptr;
  size_t used_ = 0;
  uint64_t missing_ = 0;

  alignas(64) Block* reading_ = nullptr;
  size_t read_ = 0;
  size_t readable_ = 0;
};

// Calls `visit(event, text)` with the record's own type.
template <size_t Index = 0, class Visit>
void decode(const RecordHeader& record, Visit&& visit) {
  if constexpr (Index < std::variant_size_v<Event>) {
    if (record.type != Index) {
      decode<Index + 1>(record, visit);
      return;
    }
    std::variant_alternative_t<Index, Event> event;
    const char* body = reinterpret_cast<const char*>(&record + 1);
    std::memcpy(&event, body, sizeof event);
    visit(event, std::string_view(body + sizeof event, record.text_size));
  }
}

}  // namespace otelprof
