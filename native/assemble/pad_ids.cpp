#include "assemble/pad_ids.h"

#include "model/inputs.h"

namespace otelprof {
namespace {

constexpr size_t kMaxPadIds = 16;

std::optional<int64_t> ignored_id(std::string_view op, std::string_view recorded) {
  const bool is_loss = op == "aten::cross_entropy_loss" || op == "aten::nll_loss_nd";
  if (!is_loss && op != "aten::embedding") {
    return std::nullopt;
  }
  const std::vector<Input> inputs = decode_inputs(recorded);
  const size_t position = is_loss ? 4 : 2;
  const auto* scalar = position < inputs.size() ? std::get_if<Scalar>(&inputs[position]) : nullptr;
  const auto* id = std::get_if<int64_t>(scalar);
  return id != nullptr && *id >= 0 ? std::optional(*id) : std::nullopt;
}

}  // namespace

void PadIds::add(Step& step, const Padding& batch) {
  if (batch.guessed_id < 0 || known_.contains(batch.guessed_id)) {
    step.evidence.padding += batch;
  } else {
    unconfirmed_ = batch;
  }
}

void PadIds::learn(Step& step, std::string_view op, std::string_view inputs) {
  const std::optional<int64_t> id = ignored_id(op, inputs);
  if (!id || known_.size() >= kMaxPadIds) {
    return;
  }
  known_.insert(*id);
  if (unconfirmed_ && unconfirmed_->guessed_id == *id) {
    step.evidence.padding += *unconfirmed_;
    unconfirmed_.reset();
  }
}

}  // namespace otelprof
