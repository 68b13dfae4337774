// All that is known of one step. Only the drain thread touches it.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "model/evidence.h"
#include "model/inference.h"
#include "model/memory.h"
#include "model/phase_clock.h"
#include "model/tree.h"

namespace otelprof {

// How much of the step is being recorded.
struct Recording {
  bool records_ops = false;
  // Events were lost, or recording was cut short.
  bool has_gaps = false;
  // See `Perturbation`.
  bool perturbed = false;
  // It has run long enough that it may turn out slow, so its ops are being recorded.
  bool overdue = false;
  // So the frees of what the step before allocated are seen.
  bool follows_deep_step = false;
  // The bytes of details that it may hold. 0 unless it is deep.
  size_t detail_limit = 0;
};

struct Counts {
  // What the callbacks saw, whether or not it was recorded. torch's part of the cost follows from these
  // three.
  uint64_t ops = 0;
  uint64_t ranges = 0;
  uint64_t descriptions = 0;
  uint64_t model_ops = 0;
  uint64_t compilations = 0;
  uint64_t flops = 0;
  uint64_t backward_passes = 0;
  // Calls of a model with gradients off, outside evaluation.
  uint64_t no_grad_passes = 0;
  // See `ModelReturn`.
  uint64_t graphs = 0;
  // A bit for each optimizer that stepped.
  uint32_t optimizers = 0;
  OwnTime own_time;
};

// Steps of different kinds differ by design, as a GAN's do, and are not compared with each other.
struct StepKind {
  // So many calls without gradients are a rollout, and not a teacher's or a target network's.
  static constexpr uint64_t kManyPasses = 4;

  uint32_t optimizers = 0;
  // These two are rounded, so that there are few kinds.
  uint64_t backward_passes = 0;
  uint64_t no_grad_passes = 0;
  // Of an inference step.
  uint64_t model = 0;
  bool prefills = false;
  bool decodes = false;

  auto operator<=>(const StepKind&) const = default;
};

// What `ForwardPasses` remembers of an open step.
struct PassState {
  std::optional<ModelCall> open_call;
  // The last call that has returned, unless that was inside another phase.
  std::optional<ModelCall> last_call;
  // A model has been called with gradients on, and its backward pass has not begun.
  bool in_forward = false;
  // When `eval()` was called, on which module, and the calls of trained models since.
  std::optional<PhaseClock::Mark> switched;
  uint64_t switched_module = 0;
  int calls_since_switch = 0;
  // The start of the current run of calls with gradients off, and its first module.
  std::optional<PhaseClock::Mark> run;
  uint64_t run_module = 0;
  int run_calls = 0;
  uint64_t no_grad_passes_before_run = 0;
  // A batch was fetched for the run's last call, and one has been since.
  bool run_fetched = false;
  bool fetched_for_run = false;
  bool run_evaluates = false;
  // See `Runs`.
  bool run_is_rollout = false;
  int fetches_since_call = 0;
};

// What the watchdog needs in order to end windows and to find stalls.
struct Progress {
  // Both are 0 until the step has run an op or a range, other than a garbage collection.
  Nanos first_work = 0;
  Nanos last_work = 0;
  Nanos last_activity = 0;
  int open_ops = 0;
  // From the latest stack sample. See `ThreadStack`.
  Site site;
  std::string handling;
  bool is_past_loop = false;
  // When a sample last found the thread at work, after it had left the loop that trains.
  Nanos last_work_past_loop = 0;
  // Its `DataLoader` has run out, and no model has been called since.
  bool out_of_batches = false;
  // While this training step was open: when a marked step or another loop's step first began, and when one
  // last began or ended.
  Nanos first_other_step = 0;
  Nanos last_other_step = 0;
  bool thread_has_exited = false;
  // Of a window that other steps have interrupted: when it first began, and whether a part of it was passed
  // on.
  Nanos planned_at = 0;
  bool was_split = false;
};

// The ops that found no room in the tree, over a stretch of one phase.
struct FoldedOps {
  Nanos start = 0;
  // The state of the `PhaseClock`. The stretch ends when either changes.
  Phase marked = Phase::Other;
  size_t inferred = 0;
  OpTotals ops;
};

struct Failure {
  std::string type;
  std::string message;
  std::string stack;
};

// A `DataLoader`'s worker for which a stalled step waits.
struct StuckWorker {
  bool is_running = false;
  bool is_forked = false;
  Site site;
  // Innermost first.
  std::vector<Site> frames;
};

struct Stall {
  std::string explanation;
  std::string stacks;
  std::vector<std::string> open_ranges;
  Site site;
  std::vector<StuckWorker> workers;
};

struct SlowStep {
  // The label of a `Cause`.
  std::string_view cause;
  Nanos usual = 0;
  std::string explanation;
  // Set if the cause is a line of code.
  std::string stack;
  // See `Excess`.
  std::string_view detail;
  std::string blamed;
  Site site;
};

// The first three are empty for a healthy step.
struct Outcome {
  std::optional<Failure> failure;
  std::optional<Stall> stall;
  std::optional<SlowStep> slow;
  // Of any step that has been exported.
  TraceId trace;
};

struct Step {
  Step(const Stamp& stamp, const StepBegin& begin);

  Node& root() { return tree.nodes[kRoot]; }
  [[nodiscard]] const Node& root() const { return tree.nodes[kRoot]; }
  [[nodiscard]] Nanos time_in(Phase phase) const { return phases.times()[index(phase)]; }
  [[nodiscard]] Nanos paused_time() const {
    return time_in(Phase::Eval) + time_in(Phase::Checkpoint) + time_in(Phase::Idle);
  }
  // On its device, if that paces it. A host may run far ahead.
  [[nodiscard]] Interval span() const {
    return gpu.timing.paces_step ? Interval{gpu.timing.start, gpu.timing.end}
                                 : Interval{root().start, root().end};
  }
  // The histogram and the baseline use this.
  [[nodiscard]] Nanos work_time() const { return span().length() - paused_time(); }
  // The part of that in which the device was busy, and so nothing that the host did mattered.
  [[nodiscard]] Nanos device_time() const;
  // Its time is known, and is that of the job's steady work.
  [[nodiscard]] bool is_measured() const {
    return !begin.first && !outcome.failure && !gpu.timing.is_untimed;
  }
  [[nodiscard]] StepKind kind() const;
  // The mean number of requests that ran while it did, with itself.
  [[nodiscard]] double in_flight() const {
    return std::max(concurrency.time / static_cast<double>(std::max<Nanos>(root().duration(), 1)), 1.0);
  }
  // Inputs, allocations, modules and call sites are being recorded.
  [[nodiscard]] bool is_deep() const { return recording.detail_limit != 0 && recording.records_ops; }
  // Loading a model runs ops too, but no matrix product and no backward pass.
  [[nodiscard]] bool ran_a_model() const { return counts.model_ops != 0 || phases.saw_backward(); }
  [[nodiscard]] bool only_fetched() const { return begin.fetches && inference.model_name.empty(); }
  // Its op totals cover all of it.
  [[nodiscard]] bool fully_recorded() const {
    return begin.plan.level != Level::Steps && !recording.has_gaps;
  }

  // An allocation failed, and the job did not catch that. cuDNN provokes such failures as it tries
  // algorithms.
  [[nodiscard]] bool ran_out_of_memory() const;

  void add_folded_op(const Name* op, Nanos start, const OpTotal& total);
  void add_device_time(NodeIndex op, Nanos time);
  // Merges in the step that followed this one, when a second optimizer shows that both were one iteration.
  void append(Step& tail);

  // Takes only the ranges and ops of a step that ran inside this one.
  void adopt(Step& tail);

  StepBegin begin;
  Name name;
  Tree tree;
  PhaseClock phases;
  PassState passes;
  OpTotals ops;
  // A part of `ops`. Ops past the limit on stretches are only in `ops`, with no phase.
  std::vector<FoldedOps> folded_ops;
  // By unit, what `otelprof.count` was given.
  SortedMap<double> work;
  Recording recording;
  Counts counts;
  Progress progress;
  DeviceActivity gpu;
  StepMemory memory;
  Evidence evidence;
  Inference inference;
  Concurrency concurrency;
  StepThreads threads;
  Outcome outcome;
  // The part of its span that steps of its thread which ended earlier have covered, as nested steps do.
  Nanos shared_time = 0;
};

}  // namespace otelprof
