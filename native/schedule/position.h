// Keeps the channel's record of where the job is. The drain thread runs some milliseconds behind, and would
// miss the step and phase in which a job dies. The tracker calls in under its lock.
#pragma once

#include <algorithm>
#include <array>
#include <memory>

#include "base/clock.h"
#include "base/utf8.h"
#include "channel/channel.h"

namespace otelprof {

class PositionTracker {
 public:
  void share_through(std::shared_ptr<Channel> channel) {
    channel->control().position = *position_;
    position_ = &channel->control().position;
    channel_ = std::move(channel);
  }

  void at_step(std::string_view name, int64_t number) {
    name = first_bytes(name, position_->step_name.size() - 1);
    position_->step_name[name.copy(position_->step_name.data(), name.size())] = '\0';
    position_->number = number;
  }

  void at_boundary(bool in_step) {
    const Nanos now = monotonic_now();
    if (!position_->in_step && position_->last_edge != 0) {
      position_->usual_gap += (std::min(now - position_->last_edge, kSecond) - position_->usual_gap) / 4;
    }
    position_->in_step = in_step;
    position_->last_edge = now;
    after_backward_ = model_was_called_ = false;
    update_phase();
  }

  void model_called() {
    model_was_called_ = true;
    update_phase();
  }

  void wait_for_task(bool waits) { position_->waits_for_task = waits; }

  void trains() { position_->trains = true; }

  void in_phase(Phase phase, bool begins) {
    depth_[index(phase)] = std::max(depth_[index(phase)] + (begins ? 1 : -1), 0);
    after_backward_ = after_backward_ || phase == Phase::Backward;
    position_->trains = position_->trains || after_backward_;
    update_phase();
  }

 private:
  void update_phase() {
    constexpr std::array kInnermostFirst{
        Phase::Compile, Phase::Checkpoint, Phase::Data,    Phase::Backward, Phase::Collective,
        Phase::Eval,    Phase::Optimizer,  Phase::Prefill, Phase::Decode,   Phase::Graph};
    const auto* open =
        std::ranges::find_if(kInnermostFirst, [&](Phase each) { return depth_[index(each)] > 0; });
    const Phase phase = open != kInnermostFirst.end() ? *open : Phase::Other;
    // Some trainers run the forward pass inside `Optimizer.step`.
    position_->phase =
        model_was_called_ && !after_backward_ && (phase == Phase::Other || phase == Phase::Optimizer)
            ? Phase::Forward
            : phase;
  }

  Position unshared_{};
  Position* position_ = &unshared_;
  std::shared_ptr<Channel> channel_;
  std::array<int, kPhaseLabels.size()> depth_{};
  bool model_was_called_ = false;
  bool after_backward_ = false;
};

}  // namespace otelprof
