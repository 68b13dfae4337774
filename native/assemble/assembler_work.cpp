// The part of the assembler that counts samples and tokens.
#include "assemble/assembler.h"

namespace otelprof {

void Assembler::on(const Stamp& stamp, const Fetched& batch) {
  const Step* automatic = automatic_of(stamp.thread);
  work_.fetched(batch.samples, automatic != nullptr && automatic->begin.first);
}

void Assembler::on(const Stamp& stamp, const Tokens& tokens) {
  if (tokens.id == 0) {
    count_generated(stamp, {tokens});
  } else if (Step* step = find(tokens.id); step != nullptr) {
    step->inference.add(stamp.time, tokens);
  }
}

void Assembler::count_work_of(const Stamp& stamp, const RepeatedCalls& calls) {
  if (!calls.with_grad) {
    count_generated(stamp, generation_loops_.repeat(stamp.thread, calls.count));
  }
}

void Assembler::count_work_of(const Stamp& stamp, const ModelCall& call) {
  work_.called_model(call.with_grad);
  // A job that trains uses its batches in its backward passes.
  Step* step = step_of(stamp.thread);
  if (step != nullptr && step->begin.origin == Origin::Marked && !trains_ && !has_run_backward_) {
    work_.use_fetched(*step);
  }
  if (!call.with_grad) {
    count_generated(stamp, generation_loops_.on(stamp.thread, call));
  }
}

void Assembler::count_generated(const Stamp& stamp, const GenerationLoops::Pass& pass) {
  Step* step = step_of(stamp.thread);
  if (step == nullptr || step->phases.pause() == Phase::Eval) {
    return;
  }
  const bool is_one_call = step->begin.found && step->evidence.input.calls <= 1;
  if (is_one_call) {
    step->inference.context = pass.context;
  }
  if (pass.tokens.output == 0) {
    return;
  }
  work_.add(step, "input_tokens", {static_cast<double>(pass.tokens.input), true});
  work_.add(step, "output_tokens", {static_cast<double>(pass.tokens.output), true});
  // The size of a step that is one call is that of its input.
  if (step->begin.origin == Origin::Train) {
    step->inference.add(stamp.time, pass.tokens);
  }
}

}  // namespace otelprof
