// Tells a rollout in eval mode from an evaluation. Both call a model that is in eval mode with gradients off,
// but training lives on what a rollout collects.
#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>

#include "record/events.h"

namespace otelprof {

// What one loop's updates have consumed. A row is an entry along the first dimension of a model's input.
class Updates {
 public:
  static int64_t rows_of(const ModelCall& call) {
    constexpr int64_t kMostRows = 16'000'000;
    return call.dimensions > 1 ? std::clamp<int64_t>(call.sizes[0], 1, kMostRows) : 1;
  }

  void add_call(int64_t step, const ModelCall& call, bool was_fetched) {
    if (std::exchange(step_, step) != step) {
      earlier_rows_ += std::exchange(batch_, 0);
    }
    batch_ = std::max(batch_, rows_of(call));
    fetches_ = fetches_ || was_fetched;
  }

  // The rows of the latest step, and of all steps.
  [[nodiscard]] int64_t batch() const { return batch_; }
  [[nodiscard]] int64_t rows() const { return earlier_rows_ + batch_; }
  // A `DataLoader` feeds them.
  [[nodiscard]] bool fetches() const { return fetches_; }

 private:
  int64_t step_ = -1;
  int64_t batch_ = 0;
  int64_t earlier_rows_ = 0;
  bool fetches_ = false;
};

// The runs of calls with gradients off that begin with one model.
class Runs {
 public:
  // Says whether the run that begins with this call is a rollout.
  bool begin(int64_t step, bool is_first_step, const ModelCall& call, const Updates& updates) {
    // An agent that trains on a replay buffer starts with random actions, but then acts in most steps.
    constexpr int64_t kFewSteps = 8;
    // Each row of a rollout is trained on for some epochs. A few samples, drawn to be looked at, are far
    // fewer.
    constexpr int64_t kMostEpochs = 100;
    came_before_training_ = came_before_training_ || is_first_step;
    const bool is_regular = came_before_training_ || step - step_ <= kFewSteps;
    const bool feeds_updates = updates.rows() - updated_rows_ <= kMostEpochs * rows_;
    rows_a_call_ = call.has_sizes ? Updates::rows_of(call) : rows_a_call_;
    // The calls that extend a text add no row.
    has_one_batch_ = call.takes_token_ids;
    rows_ = (step == step_ ? rows_ : 0) + (has_one_batch_ ? rows_a_call_ : 0);
    step_ = step;
    updated_rows_ = updates.rows();
    return is_regular && feeds_updates && !updates.fetches() && rows_a_call_ < updates.batch();
  }

  void add_calls(int64_t calls) { rows_ += has_one_batch_ ? 0 : calls * rows_a_call_; }

 private:
  bool came_before_training_ = false;
  // Of the latest run: its step, its rows, and the rows that the updates had had before it.
  int64_t step_ = 0;
  int64_t rows_ = 0;
  int64_t rows_a_call_ = 1;
  bool has_one_batch_ = false;
  int64_t updated_rows_ = 0;
};

}  // namespace otelprof
