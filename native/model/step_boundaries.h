// The one rule for where a training step ends, for live jobs and recorded profiles alike. A step ends when an
// optimizer steps. Different optimizers that step on one batch, as a GAN's do, end one step together.
#pragma once

#include <algorithm>
#include <optional>
#include <unordered_set>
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
    bool may_be_extended = false;
    uint32_t follows_optimizer = 0;
  };

  void backward_began() { saw_backward_ = true; }
  // The next backward pass is of another batch.
  void batch_began() { same_batch_ = false; }
  void optimizer_built() {
    ++built_;
    batch_began();
  }
  // Since the last boundary.
  [[nodiscard]] bool saw_backward() const { return saw_backward_; }
  // Empty while another optimizer is expected to step.
  [[nodiscard]] std::optional<int64_t> completed_steps() const {
    return provisional_ ? std::nullopt : std::optional(steps_);
  }

  [[nodiscard]] Boundary predict(uint64_t optimizer) const {
    const bool extends = (!saw_backward_ || same_batch_) && group_.size() != 0 && group_.size() < kMaxGroup &&
                         !group_.contains(optimizer);
    const Group& before = extends ? previous_group_ : group_;
    return {extends, before.contains(optimizer) && before.last() != optimizer};
  }

  Boundary optimizer_stepped(uint64_t optimizer) {
    Boundary boundary = predict(optimizer);
    if (!boundary.extends_previous) {
      std::swap(previous_group_, group_);
      group_.clear();
      ++steps_;
    }
    group_.add(optimizer);
    if (boundary.extends_previous && saw_backward_) {
      largest_group_ = std::max(largest_group_, group_.size());
    }
    boundary.may_be_extended = group_.size() < std::max(largest_group_, steps_ <= kStepsToLearn ? built_ : 0);
    boundary.follows_optimizer = bit_of(optimizer);
    saw_backward_ = false;
    same_batch_ = true;
    provisional_ = boundary.provisional;
    return boundary;
  }

 private:
  // Optimizers that end a step together. A job may have one for each parameter, and most jobs have one in
  // all, which then needs no allocation.
  class Group {
   public:
    void add(uint64_t optimizer) {
      if (last_) {
        earlier_.insert(*last_);
      }
      last_ = optimizer;
    }
    void clear() {
      if (!earlier_.empty()) {
        earlier_.clear();
      }
      last_.reset();
    }
    [[nodiscard]] bool contains(uint64_t optimizer) const {
      return last_ == optimizer || earlier_.contains(optimizer);
    }
    [[nodiscard]] size_t size() const { return earlier_.size() + (last_ ? 1 : 0); }
    [[nodiscard]] std::optional<uint64_t> last() const { return last_; }

   private:
    std::unordered_set<uint64_t> earlier_;
    std::optional<uint64_t> last_;
  };

  static constexpr size_t kMaxGroup = 65'536;
  // An optimizer that has not stepped by then is no longer waited for.
  static constexpr int64_t kStepsToLearn = 16;
  static constexpr size_t kMaxKnown = 31;

  uint32_t bit_of(uint64_t optimizer) {
    const auto at = static_cast<size_t>(std::ranges::find(known_, optimizer) - known_.begin());
    if (at == known_.size() && at < kMaxKnown) {
      known_.push_back(optimizer);
    }
    return uint32_t{1} << at;
  }

  bool saw_backward_ = false;
  bool provisional_ = false;
  bool same_batch_ = false;
  int64_t steps_ = 0;
  size_t built_ = 0;
  // Of the groups that had several backward passes.
  size_t largest_group_ = 0;
  std::vector<uint64_t> known_;
  // The optimizers that ended the last step together, and those that ended the step before it.
  Group group_;
  Group previous_group_;
};

}  // namespace otelprof
