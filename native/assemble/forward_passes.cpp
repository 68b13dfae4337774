#include "assemble/forward_passes.h"

#include <algorithm>
#include <utility>

namespace otelprof {
namespace {

constexpr size_t kMaxModels = 4096;
// What a model does inside one of these is part of that phase.
constexpr std::array kEnclosing{Phase::Backward, Phase::Data, Phase::Compile, Phase::Checkpoint, Phase::Eval};

bool is_enclosed(const Step& step) {
  return std::ranges::any_of(kEnclosing, [&](Phase phase) { return step.phases.inside(phase); });
}

int64_t place_in_loop(const Step& step) { return step.begin.number - step.begin.numbers_of_others; }

void end_run(Step& step) {
  PassState& state = step.passes;
  if (state.run) {
    step.evidence.settle_samples(Phase::Other);
  }
  state.run.reset();
  state.run_evaluates = state.run_is_rollout = state.run_fetched = state.fetched_for_run = false;
  state.run_calls = 0;
  step.phases.set_evaluating(false);
}

// Scores are computed after the last call. A fetch since then was the next step's, and ends the evaluation.
void extend_evaluation(Step& step, Nanos time) {
  if (step.passes.run && step.passes.run_evaluates && step.passes.fetches_since_call == 0) {
    step.phases.evaluated_since(*step.passes.run, time);
  }
}

}  // namespace

ForwardPasses::Model& ForwardPasses::model_of(const Step& step, uint64_t module) {
  if (models_.size() >= kMaxModels) {
    models_.clear();
    updates_.clear();
  }
  return models_[{step.begin.loop, module}];
}

void ForwardPasses::on(Step& step, Nanos time, const ModelCall& call) {
  if (is_enclosed(step)) {
    return;
  }
  PassState& state = step.passes;
  state.open_call = call;
  step.progress.out_of_batches = false;
  if (!call.with_grad) {
    on_no_grad(step, time, call);
    if (!state.run_evaluates) {
      step.evidence.input.add(call);
    }
    return;
  }
  step.evidence.input.add(call);
  if (step.begin.origin == Origin::Train) {
    updates_[step.begin.loop].add_call(place_in_loop(step), call, step.time_in(Phase::Data) > 0);
  }
  Model& model = model_of(step, call.module);
  model.trained = model.trained || call.training;
  if (call.training || !model.trained) {
    state.switched.reset();
  }
  ++state.calls_since_switch;
  end_run(step);
  step.phases.wake(time);
  if (!std::exchange(state.in_forward, true)) {
    step.phases.settle(time);
  }
}

void ForwardPasses::begin_run(Step& step, Nanos time, const ModelCall& call) {
  PassState& state = step.passes;
  state.in_forward ? step.phases.claim(time, Phase::Forward) : step.phases.settle(time);
  state.run = state.switched ? *state.switched : step.phases.mark(time);
  state.run_module = call.module;
  state.no_grad_passes_before_run = step.counts.no_grad_passes;
  state.fetches_since_call = state.switched ? state.fetches_since_call : 0;
  if (step.begin.origin == Origin::Train) {
    Runs& runs = model_of(step, call.module).runs;
    state.run_is_rollout = runs.begin(place_in_loop(step), step.begin.first, call, updates_[step.begin.loop]);
  }
}

void ForwardPasses::on_no_grad(Step& step, Nanos time, const ModelCall& call) {
  PassState& state = step.passes;
  if (state.run) {
    // The time between the calls is part of a rollout, or of generating.
    step.phases.claim(time, Phase::NoGrad);
    step.evidence.settle_samples(Phase::NoGrad);
  } else {
    begin_run(step, time, call);
  }
  state.run_calls += call.module == state.run_module ? 1 : 0;
  state.run_fetched = std::exchange(state.fetches_since_call, 0) > 0 || state.fetched_for_run;
  state.fetched_for_run = false;

  state.run_is_rollout = state.run_is_rollout && !state.run_fetched;
  rolls_out_ = rolls_out_ || state.run_is_rollout;

  Model& model = model_of(step, call.module);
  if (step.begin.origin == Origin::Train && call.module == state.run_module) {
    model.runs.add_calls(1);
  }
  const int64_t place = place_in_loop(step);
  if (model.last_step != place && !step.begin.found) {
    model.in_each_step = std::exchange(model.last_step, place) == place - 1;
  }
  // A teacher or a policy is called in each step. An evaluation in each step has batches of its own.
  const bool was_switched = state.switched && state.switched_module == call.module;
  const bool is_like_evaluation = model.in_each_step ? model.trained && state.run_fetched
                                                     : model.trained || was_switched || state.run_calls > 1;
  // A step that the user has marked may be there to infer.
  const bool may_pause = may_evaluate(step) && (step.begin.origin == Origin::Train || state.switched);
  state.run_evaluates =
      state.run_evaluates || (may_pause && !call.training && is_like_evaluation && !state.run_is_rollout);
  step.counts.no_grad_passes =
      state.run_evaluates ? state.no_grad_passes_before_run : step.counts.no_grad_passes + 1;
  step.phases.set_evaluating(state.run_evaluates);
  extend_evaluation(step, time);
}

void ForwardPasses::on(Step& step, Nanos time, const ModelReturn& done) {
  step.counts.graphs += done.has_graph ? 1 : 0;
  step.passes.last_call = std::exchange(step.passes.open_call, std::nullopt);
  if (const std::optional<ModelCall>& call = step.passes.last_call) {
    step.phases.claim(time, call->with_grad ? Phase::Forward : Phase::NoGrad);
    if (!call->with_grad) {
      step.evidence.settle_samples(Phase::NoGrad);
    }
    extend_evaluation(step, time);
  }
}

// The first of the calls is judged as any other, and the rest only add to its counts.
void ForwardPasses::on(Step& step, Nanos time, const RepeatedCalls& repeats) {
  PassState& state = step.passes;
  if (!state.last_call) {
    return;
  }
  ModelCall call = *state.last_call;
  call.has_sizes = false;
  on(step, time, call);
  on(step, time, ModelReturn{});
  const uint32_t others = repeats.count - 1;
  if (state.run && step.begin.origin == Origin::Train) {
    model_of(step, state.run_module).runs.add_calls(others);
  }
  if (!state.run_evaluates) {
    step.evidence.input.repeat_last(others);
    step.counts.no_grad_passes += call.with_grad ? 0 : others;
  }
}

void ForwardPasses::on(Step& step, Nanos time, const ModeSwitch& change) const {
  PassState& state = step.passes;
  if (is_enclosed(step) || state.open_call) {
    return;
  }
  if (!change.training) {
    if (!state.run_evaluates && !state.switched) {
      end_run(step);
      state.switched = step.phases.mark(time);
      state.switched_module = change.module;
      state.calls_since_switch = state.fetches_since_call = 0;
    }
    return;
  }
  // An evaluation may leave gradients on, or be a compiled function, in which no call is seen.
  // An agent's rollout shows no call either, if all its actions were random.
  const bool may_have_evaluated =
      state.calls_since_switch > 1 || (state.calls_since_switch == 0 && !rolls_out_);
  if (state.switched && !state.run && state.switched_module == change.module && may_evaluate(step) &&
      may_have_evaluated) {
    step.phases.evaluated_since(*state.switched, time);
    state.in_forward = false;
  }
  extend_evaluation(step, time);
  if (state.run_evaluates) {
    end_run(step);
  }
  state.switched.reset();
}

void ForwardPasses::before(Step& step, Nanos time, Phase phase) {
  PassState& state = step.passes;
  if (phase == Phase::Data && state.run_evaluates && state.run_fetched) {
    // The evaluation's own loader is asked once more, and finds that it has run out.
    extend_evaluation(step, time);
    step.phases.count_next_fetch_as_evaluation();
    state.run_fetched = false;
    state.fetched_for_run = true;
  } else if (phase == Phase::Data) {
    ++state.fetches_since_call;
    state.in_forward = false;
    step.phases.set_evaluating(false);
  } else if (phase == Phase::Backward || phase == Phase::Checkpoint || phase == Phase::Eval) {
    if (phase == Phase::Checkpoint) {
      extend_evaluation(step, time);
    }
    end_run(step);
    state.switched.reset();
    state.in_forward = false;
  }
}

}  // namespace otelprof
