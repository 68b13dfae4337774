// The level that is in force: the most detail that any open step needs. Its tracker's mutex guards it.
#pragma once

#include <array>
#include <functional>
#include <optional>
#include <utility>

#include "record/events.h"

namespace otelprof {

class Levels {
 public:
  // Each is told of changes only. The second also hears whether the user has requested an open step.
  using Observe = std::function<void(OtelprofObserve)>;
  using TellDevice = std::function<void(Level, bool requested)>;

  Levels(Observe observe, TellDevice tell_device)
      : observe_(std::move(observe)), tell_device_(std::move(tell_device)) {}

  // `steps` is 1 for a step that begins, and -1 for one that ends.
  void count(Level level, bool requested, int steps) {
    open_[index(level)] += steps;
    requested_ += requested ? steps : 0;
  }
  [[nodiscard]] bool is_requested() const { return requested_ > 0; }

  // One open step of the level `ignored` does not count.
  void apply(std::optional<Level> ignored) {
    size_t highest = open_.size() - 1;
    while (highest > 0 && open_[highest] == (ignored == static_cast<Level>(highest) ? 1 : 0)) {
      --highest;
    }
    if (is_stopped_) {
      return;
    }
    const auto needed = static_cast<OtelprofObserve>(kOtelprofObserveUserRanges + highest);
    const bool changed = std::exchange(observed_, needed) != needed;
    if (changed) {
      observe_(needed);
    }
    if (std::exchange(told_requested_, is_requested()) != is_requested() || changed) {
      tell_device_(static_cast<Level>(highest), is_requested());
    }
  }

  void stop() {
    is_stopped_ = true;
    observe_(kOtelprofObserveNothing);
  }

 private:
  Observe observe_;
  TellDevice tell_device_;
  std::array<int, kLevelLabels.size()> open_{};
  int requested_ = 0;
  OtelprofObserve observed_ = kOtelprofObserveNothing;
  bool told_requested_ = false;
  bool is_stopped_ = false;
};

}  // namespace otelprof
