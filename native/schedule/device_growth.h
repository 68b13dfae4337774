// Watches what one device holds between steps, on the job's thread. A leak can fill a device before the
// exporter has seen enough steps to report it, and its line must be recorded before then.
#pragma once

#include <algorithm>
#include <cstdint>

#include "record/events.h"

namespace otelprof {

class DeviceGrowth {
 public:
  // Takes the reading at the end of a step. True if the next steps should be deep.
  bool add(const DeviceMemory& reading) {
    if (readings_ < kStartUpReadings) {
      ++readings_;
      highest_ = reading.allocated;
      start_from(reading);
      return false;
    }
    if (reading.allocated <= highest_) {
      return false;
    }
    highest_ = reading.allocated;
    ++rises_;
    const uint64_t grown = highest_ - from_;
    const bool is_steady = rises_ >= (kSteadyRises << requests_) && grown >= kLeastBytes;
    const bool is_fast = rises_ >= kFastRises && grown >= std::max(room_ / 4, kLeastBytes);
    if (requests_ == kMaxRequests || !(is_steady || is_fast)) {
      return false;
    }
    ++requests_;
    start_from(reading);
    return true;
  }

  [[nodiscard]] bool has_grown() const { return requests_ != 0; }

 private:
  // An optimizer makes its state in the first step, and libraries their workspaces.
  static constexpr int kStartUpReadings = 2;
  // A size that only varies reaches a new high about ln(n) times in n steps.
  static constexpr uint64_t kSteadyRises = 24;
  static constexpr uint64_t kFastRises = 3;
  // The least that the finding `memory_growth` reports.
  static constexpr uint64_t kLeastBytes = uint64_t{48} << 20U;
  static constexpr unsigned kMaxRequests = 4;

  void start_from(const DeviceMemory& reading) {
    from_ = reading.allocated;
    room_ = reading.capacity - std::min(reading.peak, reading.capacity);
    rises_ = 0;
  }

  int readings_ = 0;
  unsigned requests_ = 0;
  uint64_t highest_ = 0;
  // The next three members count from the last request, or else from the end of start-up.
  uint64_t from_ = 0;
  uint64_t room_ = 0;
  uint64_t rises_ = 0;
};

}  // namespace otelprof
