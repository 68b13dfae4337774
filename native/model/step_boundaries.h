// The one rule for where a training step ends, for live jobs and recorded profiles alike. A step ends when an
// optimizer steps. Different optimizers that step with no backward pass between them end one step together.
#pragma once

#include <algorithm>
#include <optional>
#include <vector>

#include "record/events.h"

namespace otelprof {

// With no training steps, ops are grouped into windows of at most this length.
inline constexpr Nanos kWindowLength = kSecond;

// `optimizer` is any number that tells optimizers apart.
class StepBoundaries {
 public:
  // See the members of `StepBegin` with these names.
  struct Boundary {
    bool extends_previous = false;
    bool provisional = false;
  };

  void backward_began() { saw_backward_ = true; }
  // Since the last boundary.
  [[nodiscard]] bool saw_backward() const { return saw_backward_; }
  // Empty while another optimizer is expected to step.
  [[nodiscard]] std::optional<int64_t> completed_steps() const {
    return provisional_ ? std::nullopt : std::optional(steps_);
  }

  [[nodiscard]] Boundary predict(uint64_t optimizer) const {
    const bool extends = !saw_backward_ && !group_.empty() && group_.size() < kMaxGroup &&
                         std::ranges::count(group_, optimizer) == 0;
    const std::vector<uint64_t>& before = extends ? previous_group_ : group_;
    return {extends, std::ranges::count(before, optimizer) != 0 && before.back() != optimizer};
  }

  Boundary optimizer_stepped(uint64_t optimizer) {
    const Boundary boundary = predict(optimizer);
    if (!boundary.extends_previous) {
      previous_group_.swap(group_);
      group_.clear();
      ++steps_;
    }
    group_.push_back(optimizer);
    saw_backward_ = false;
    provisional_ = boundary.provisional;
    return boundary;
  }

 private:
  static constexpr size_t kMaxGroup = 64;

  bool saw_backward_ = false;
  bool provisional_ = false;
  int64_t steps_ = 0;
  // The optimizers that ended the last step together, and those that ended the step before it.
  std::vector<uint64_t> group_;
  std::vector<uint64_t> previous_group_;
};

}  // namespace otelprof
