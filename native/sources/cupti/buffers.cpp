#include "sources/cupti/buffers.h"

#include <algorithm>
#include <utility>

namespace otelprof::cupti {

Buffers& Buffers::instance() {
  static auto& buffers = *new Buffers;
  return buffers;
}

void Buffers::on_requested(uint8_t** buffer, size_t* size, size_t* max_records) {
  Buffers& self = instance();
  const std::scoped_lock lock(self.mutex_);
  auto* slot = std::ranges::find(self.slots_, State::Free, &Slot::state);
  // A spare is free again as soon as it is full, so all of them are in use only if CUPTI hoards them.
  *buffer = slot != self.slots_.end()
                ? self.memory_ + (kBytes * static_cast<size_t>(slot - self.slots_.begin()))
                : nullptr;
  *size = *buffer != nullptr ? kBytes : 0;
  *max_records = 0;
  if (*buffer != nullptr) {
    *slot = {.state = State::Lent, .lent_at = ticks_now()};
  }
}

void Buffers::on_completed(void* /*context*/, uint32_t /*stream*/, uint8_t* buffer, size_t /*size*/,
                           size_t used) {
  Buffers& self = instance();
  const std::scoped_lock lock(self.mutex_);
  // It may be one that Kineto gave out.
  if (Slot* slot = self.slot_of(buffer); slot != nullptr) {
    const bool spare = slot >= &self.slots_[kCount];
    self.thrown_away_ += spare && used != 0 ? 1 : 0;
    *slot = {.state = spare ? State::Free : State::Completed, .used = std::min(used, kBytes)};
  }
}

Buffers::Slot* Buffers::slot_of(const uint8_t* buffer) {
  const size_t slot = (reinterpret_cast<uintptr_t>(buffer) - reinterpret_cast<uintptr_t>(memory_)) / kBytes;
  return slot < slots_.size() ? &slots_[slot] : nullptr;
}

std::vector<std::span<uint8_t>> Buffers::take_completed() {
  std::vector<std::span<uint8_t>> completed;
  completed.reserve(kCount);
  const std::scoped_lock lock(mutex_);
  for (size_t slot = 0; slot < kCount; ++slot) {
    if (slots_[slot].state == State::Completed) {
      slots_[slot].state = State::Reading;
      completed.emplace_back(memory_ + (kBytes * slot), slots_[slot].used);
    }
  }
  return completed;
}

void Buffers::give_back(const uint8_t* buffer) {
  const std::scoped_lock lock(mutex_);
  *slot_of(buffer) = {};
}

std::optional<Ticks> Buffers::oldest_lent() {
  const std::scoped_lock lock(mutex_);
  std::optional<Ticks> oldest;
  for (const Slot& slot : slots_) {
    if (slot.state == State::Lent) {
      oldest = std::min(oldest.value_or(slot.lent_at), slot.lent_at);
    }
  }
  return oldest;
}

void Buffers::write_off_lent() {
  const std::scoped_lock lock(mutex_);
  for (Slot& slot : slots_) {
    slot.state = slot.state == State::Lent ? State::WrittenOff : slot.state;
  }
}

uint64_t Buffers::take_thrown_away() {
  const std::scoped_lock lock(mutex_);
  return std::exchange(thrown_away_, 0);
}

}  // namespace otelprof::cupti
