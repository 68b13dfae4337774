// Begins and ends steps as they happen, on the job's own threads, because the next step's level
// must be in force before its first op. The drain thread also calls in, to cut windows and to change
// an open step's level. One mutex guards everything; nothing under it takes the GIL or calls CUPTI.
#pragma once

#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <string_view>

#include "model/step_boundaries.h"
#include "schedule/levels.h"
#include "schedule/planner.h"
#include "schedule/position.h"
#include "schedule/thread_states.h"

namespace otelprof {

class StepTracker {
 public:
  static constexpr size_t kMaxOpenSteps = 1024;

  // What a device needs to hear.
  struct DeviceHooks {
    // The steps that are about to end and begin. Either can be 0.
    std::function<void(StepId ends, StepId begins)> on_boundary = [](StepId, StepId) {};
    std::function<void(Edge)> on_edge = [](Edge) {};
    Levels::TellDevice on_level = [](Level, bool) {};
  };

  // `set_lean` is told of each step that begins.
  StepTracker(Planner& planner, Levels::Observe observe, std::function<void(bool)> set_lean,
              DeviceHooks device);

  void start();
  void stop();
  void share_position(std::shared_ptr<Channel> channel);
  void phase_changed(Phase phase, bool begins);
  void reached(Edge edge);
  void model_called(bool is_step);

  // What a CUDA graph holds. Capturing it runs none of that, so no step begins or ends meanwhile.
  struct Graph {
    bool has_backward = false;
    // The last that stepped, or 0.
    uint64_t optimizer = 0;
  };
  void begin_graph();
  Graph end_graph();
  void replay_graph(bool has_backward);

  // The process is a pool's worker, and is between two of its tasks.
  void wait_for_task(bool waits);

  // Automatic steps. `optimizer` is any number that tells optimizers apart.
  // Called as the optimizer's constructor begins, and again when it is done.
  void optimizer_built(bool is_done);
  void optimizer_range_began();
  void optimizer_stepped(uint64_t optimizer);
  void optimizer_range_ended();
  // In the last step, another optimizer stepped after this one.
  bool expects_optimizer_after(uint64_t optimizer);
  // A lean pass gets no events on the device.
  void backward_began(bool is_lean);
  void backward_ended();
  // The open backward pass is for the gradient of a model's input.
  void optimises_input();
  // The iteration is over, whether or not the gradient scaler let an optimizer step.
  void scaler_updated();
  // Ends the open window, or start-up, unless `open` has ended already.
  void cut_window(StepId open, bool had_work);

  // Gives 0 when too many steps are open.
  StepId begin_marked(std::string_view name, const SpanContext& parent, bool nested = false);
  // For an inference step that otelprof has found. It also gives 0 on a thread that trains.
  StepId begin_found(std::string_view name, const SpanContext& parent, const ModelCall& call = {0, false});
  // Batch prediction waits for its data before it calls its model.
  void fetch_begins();
  void loader_dropped();
  void end_marked(StepId id);
  void take_turn(StepId id, Turn turn);
  bool is_open(StepId id);
  // The innermost marked step that the calling thread runs or has joined, or 0.
  StepId running_step();
  bool thread_trains();
  // The calling thread neither trains nor runs a step.
  bool is_outside_steps();
  // For a user range that is a step. One inside another of its thread is not.
  void step_range_began(uint64_t token);
  void step_range_ended(uint64_t token);

  // `marked` is the caller's innermost marked step, or 0. A trainer's numbers give way to the user's.
  void set_number(StepId marked, int64_t number, bool from_trainer = false);
  void set_level(StepId id, Level level);
  // 0 while the user's marked steps are the only ones.
  StepId automatic_step();
  int64_t training_number();
  // Of all names. Optimizers that end one step together begin one.
  uint64_t steps_begun();
  std::optional<int64_t> completed_steps();
  uint64_t take_refused();

 private:
  struct Counter {
    int64_t ordinal = 0;
    int64_t number = 0;
  };
  struct OpenStep {
    Level level;
    Counter* counter;
    // It is a literal, or a key of `marked_counters_`.
    std::string_view name;
    int64_t number;
    bool requested;
    // The thread that runs a marked step, or 0 while it is suspended.
    uint64_t thread;
  };

  StepId open_marked(std::string_view name, StepBegin begin);
  void drop_fetching();
  void drop_automatic();
  [[nodiscard]] StepId running_here() const;
  bool trains_here();
  bool marks_its_training();
  [[nodiscard]] bool only_waits_for_ops() const;
  void note_boundary();
  void close_marked(StepId id, bool is_dropped = false);
  Plan training_plan();
  void end_training_step(uint64_t optimizer);
  void begin_automatic(StepBegin begin, int64_t advance);
  StepId open(StepBegin begin, std::string_view name, std::string_view label, Counter& counter,
              bool requested = false);
  void close(StepId id);
  void apply_level();
  void note_newest_step();

  Planner& planner_;
  Levels levels_;
  std::function<void(bool)> set_lean_;
  DeviceHooks device_;
  std::mutex mutex_;
  PositionTracker position_;

  StepId last_id_ = 0;
  uint64_t steps_begun_ = 0;
  std::map<StepId, OpenStep> open_;
  uint64_t refused_ = 0;
  SortedMap<Counter> marked_counters_;

  ThreadStates threads_;
  bool has_optimizer_ = false;
  bool has_run_backward_ = false;
  bool has_other_ranks_ = false;
  // The thread that ended the last automatic training step.
  uint64_t automatic_thread_ = 0;
  // The first of these includes tentative steps.
  bool has_found_steps_ = false;
  bool has_sure_steps_ = false;

  // `Marked` while there is no automatic step.
  Origin mode_ = Origin::Train;
  StepId automatic_ = 0;
  Level automatic_level_ = Level::Steps;
  Counter training_;
  // What that was before the first tentative training step.
  std::optional<Counter> sure_training_;
  bool optimises_input_ = false;
  Counter windows_;
  bool user_numbers_steps_ = false;
  // A plan is made once, because making it uses up a request for a deep step.
  std::optional<std::pair<int64_t, Plan>> planned_;

  int optimizer_depth_ = 0;
  int backward_depth_ = 0;
  bool backward_is_lean_ = false;
  // An optimizer that has stepped, while its range or a backward pass is still open.
  std::optional<uint64_t> stepped_;
  StepBoundaries boundaries_;
  std::optional<Graph> captured_;
  uint64_t capturing_thread_ = 0;
};

}  // namespace otelprof
