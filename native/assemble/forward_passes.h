// Tells forward passes, passes without gradients and evaluation apart. It uses only the calls of a model,
// which are seen at every level.
#pragma once

#include <map>
#include <utility>

#include "assemble/rollouts.h"
#include "model/step.h"

namespace otelprof {

class ForwardPasses {
 public:
  // Only a job that trains evaluates. Loading a model sets eval mode too, and a server never leaves it.
  void job_trains() { trains_ = true; }

  void on(Step& step, Nanos time, const ModelCall& call);
  static void on(Step& step, Nanos time, const ModelReturn& done);
  void on(Step& step, Nanos time, const RepeatedCalls& repeats);
  void on(Step& step, Nanos time, const ModeSwitch& change) const;
  // The step's thread is about to enter this phase.
  static void before(Step& step, Nanos time, Phase phase);

 private:
  struct Model {
    // It has been called in training mode, with gradients on.
    bool trained = false;
    // The last step that called it with gradients off, and whether the step before that did too.
    int64_t last_step = -2;
    bool in_each_step = false;
    Runs runs;
  };

  Model& model_of(const Step& step, uint64_t module);
  void begin_run(Step& step, Nanos time, const ModelCall& call);
  void on_no_grad(Step& step, Nanos time, const ModelCall& call);
  [[nodiscard]] bool may_evaluate(const Step& step) const { return trains_ && !step.begin.first; }

  bool trains_ = false;
  bool rolls_out_ = false;
  // By loop and module.
  std::map<std::pair<uint32_t, uint64_t>, Model> models_;
  // By loop.
  std::map<uint32_t, Updates> updates_;
};

}  // namespace otelprof
