// Tells when a thread that has trained may have gone on to serve. Its tracker's mutex guards it.
#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>

namespace otelprof {

// A pause is a thread's calls of a model with gradients off, since the thread last trained.
class TrainingPause {
 public:
  void add_calls(uint64_t calls) { calls_ += is_fetching_ || marked_depth_ > 0 ? 0 : calls; }
  void training_resumed() {
    longest_ = std::max(longest_, std::exchange(calls_, 0));
    is_fetching_ = false;
  }
  // From a fetch until its loader runs out, the calls are an evaluation.
  void set_fetching(bool is_fetching) { is_fetching_ = is_fetching; }
  // The calls inside a phase that the user marks, or inside a library's call, are parts of that.
  void in_marked_block(bool begins) { marked_depth_ = std::max(marked_depth_ + (begins ? 1 : -1), 0); }

  // Rollouts and evaluations recur, so only a pause that is much longer than the earlier ones may be serving.
  [[nodiscard]] bool may_be_serving() const {
    return !is_fetching_ && marked_depth_ == 0 && calls_ > std::max(2 * longest_, kCallsOfAnyStep);
  }

 private:
  // Any training step may call a teacher or a target network this often.
  static constexpr uint64_t kCallsOfAnyStep = 4;

  uint64_t calls_ = 0;
  uint64_t longest_ = 0;
  bool is_fetching_ = false;
  int marked_depth_ = 0;
};

}  // namespace otelprof
