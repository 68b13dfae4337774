// The part of the assembler that holds steps back until it is clear whether they are parts of training.
#include <algorithm>
#include <span>
#include <utility>

#include "assemble/assembler.h"

namespace otelprof {
namespace {

// A job that has an optimizer may evaluate for long before it trains. One that has none most likely serves.
struct Patience {
  size_t steps;
  Nanos time;
};
constexpr Patience kWithOptimizer{4096, 60 * kSecond};
constexpr Patience kWithoutOptimizer{32, 3 * kSecond};
// Fewer calls than this after the last training step are an evaluation.
constexpr size_t kLeastCallsOfServing = 32;

}  // namespace

void Assembler::hold_tentative(std::unique_ptr<Step> step) {
  const bool has_failed = step->outcome.failure.has_value();
  tentative_.push_back(std::move(step));
  if (trusts_tentative_ || has_failed ||
      tentative_.size() >= (trains_ ? kWithOptimizer : kWithoutOptimizer).steps) {
    release_tentative();
  }
}

void Assembler::release_tentative() {
  for (std::unique_ptr<Step>& step : std::exchange(tentative_, {})) {
    trusts_tentative_ = true;
    infers_ = infers_ || step->begin.found;
    pass_on(std::move(step));
  }
}

void Assembler::drop_tentative_calls() {
  if (!std::exchange(has_run_backward_, true)) {
    if (automatic_ != nullptr && !tentative_.empty() && !infers_) {
      automatic_->progress.first_other_step = 0;
    }
    for (const std::unique_ptr<Step>& step : std::exchange(tentative_, {})) {
      give_to_training(*step);
    }
  }
}

void Assembler::give_to_training(Step& call) {
  if (call.begin.tentative && has_run_backward_) {
    marked_.disown(call.threads.own.id);
  }
  Step* training = automatic_of(call.threads.own.id);
  if (training == nullptr || !call.begin.tentative || !training->recording.records_ops) {
    ranges_.release_nodes(call);
    return;
  }
  // The training step has counted these itself.
  call.counts.no_grad_passes = call.counts.graphs = 0;
  training->memory.live += call.memory.live;
  std::vector<Node>& nodes = training->tree.nodes;
  const auto own = static_cast<NodeIndex>(nodes.size());
  NodeIndex around = own - 1;
  const auto holds_call = [&](const Node& node) {
    return node.thread == call.root().thread && !node.async && node.start <= call.root().start &&
           (node.end == 0 || node.end >= call.root().end);
  };
  while (around != kRoot && !holds_call(nodes[around])) {
    --around;
  }
  training->adopt(call);
  for (Node& node : std::span(nodes).subspan(own)) {
    node.parent = node.parent != kRoot ? node.parent : around;
  }
}

std::unique_ptr<Step> Assembler::merge_tentative(std::unique_ptr<Step> last) {
  tentative_.push_back(std::move(last));
  std::unique_ptr<Step> first = std::move(tentative_.front());
  for (size_t at = 1; at < tentative_.size(); ++at) {
    first->append(*tentative_[at]);
  }
  tentative_.clear();
  return first;
}

void Assembler::hold_after_training(std::unique_ptr<Step> call) {
  Pause& pause = pauses_[call->threads.own.id];
  if (pause.is_serving || call->outcome.failure) {
    pass_on(std::move(call));
    return;
  }
  pause.calls.push_back(std::move(call));
  if (pause.calls.size() >= kWithOptimizer.steps) {
    release_as_serving(pause);
  }
}

void Assembler::release_as_serving(Pause& pause) {
  pause.is_serving = infers_ = true;
  // The calls that are still held keep their names and their device's work from being forgotten.
  for (; !pause.calls.empty(); pause.calls.pop_front()) {
    pass_on(std::move(pause.calls.front()));
  }
}

void Assembler::end_pause(ThreadId thread, bool resumes_training) {
  const auto found = pauses_.find(thread);
  if (found == pauses_.end()) {
    return;
  }
  if (!resumes_training && found->second.calls.size() >= kLeastCallsOfServing) {
    release_as_serving(found->second);
  }
  for (const std::unique_ptr<Step>& call : found->second.calls) {
    give_to_training(*call);
  }
  pauses_.erase(found);
}

void Assembler::release_overdue_tentative(Nanos now) {
  if (!tentative_.empty() &&
      now - tentative_.front()->root().end >= (trains_ ? kWithOptimizer : kWithoutOptimizer).time) {
    release_tentative();
  }
  for (auto& [thread, pause] : pauses_) {
    if (pause.calls.size() >= kLeastCallsOfServing &&
        now - pause.calls.front()->root().end >= kWithOptimizer.time) {
      release_as_serving(pause);
    }
  }
}

}  // namespace otelprof
