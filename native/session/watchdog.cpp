#include "session/watchdog.h"

#include <algorithm>
#include <utility>

#include "model/step_boundaries.h"

namespace otelprof {
namespace {

constexpr Nanos kHeartbeatAfter = 5 * kSecond;
// Saving and compiling are silent by nature, and slow on large models.
constexpr Nanos kLongestPause = 1800 * kSecond;
constexpr Nanos kLongestIdleRecording = kSecond;
// The exporter starts with the end of the first step, or once that has taken this long.
constexpr Nanos kLongFirstStep = kSecond;

constexpr Nanos kWindowIdle = 50 * kMillisecond;
constexpr size_t kWindowNodes = 100'000;
// With no optimizer, start-up is over once a model has run, or at the latest after this long.
constexpr uint64_t kInferenceOps = 16;
constexpr Nanos kLongestStartUp = 30 * kSecond;

bool pausing(const Step& step) { return step.phases.pause() != Phase::Other; }

// The training step's thread has finished training, while the job serves or trains on other threads.
bool is_left_behind(const Step& step) {
  // A thread that takes gradients beside several loops gets a loop too, but may never step an optimizer.
  const bool awaits_optimizer = step.phases.saw_backward() && step.begin.began_at == 0;
  return step.progress.last_other_step >= step.progress.last_activity && !step.passes.in_forward &&
         !awaits_optimizer && step.phases.current() == Phase::Other;
}

// The step is silent because it has nothing to do.
bool is_resting(const Step& step) {
  const bool has_fetched = step.only_fetched() && !step.phases.inside(Phase::Data);
  return step.phases.pause() == Phase::Idle || is_left_behind(step) || has_fetched ||
         (step.threads.yield && step.threads.helpers.empty());
}

}  // namespace

Watchdog::Watchdog(Converter& converter, Planner& planner, StepControls controls, Nanos stall_after)
    : converter_(converter),
      planner_(planner),
      controls_(std::move(controls)),
      sampler_(converter.run_lines(), controls_.read_stacks, controls_.read_worker, controls_.is_inside_op,
               controls_.is_in_repeated_call, controls_.read_cpu_time),
      gap_sampler_(converter.run_lines(), controls_.read_stacks, controls_.is_inside_op,
                   controls_.read_cpu_time),
      stall_after_(stall_after) {}

void Watchdog::check(Nanos now) {
  const bool trains = converter_.assembler().trains();
  if (trains) {
    sampler_.job_trains();
  }
  for (const auto& [id, open] : converter_.assembler().open_steps()) {
    Step& step = *open;
    if (step.begin.origin == Origin::Window || (step.begin.first && !trains)) {
      // Batch prediction may hang in its very first fetch.
      step.phases.inside(Phase::Data) && step.begin.first ? watch_silence(step, now)
                                                          : watch_window(step, now);
    } else {
      watch_overdue(step, now);
      watch_silence(step, now);
      watch_left_behind(step, now);
    }
    watch_first_step(step, now);
    watch_budget(step, now);
    set_level(step, now);
  }
  sampler_.sample(converter_.assembler().open_steps(), now);
  gap_sampler_.sample(converter_.assembler().open_steps(), now);
  std::erase_if(watches_,
                [&](const auto& each) { return converter_.assembler().find(each.first) == nullptr; });
  last_check_ = now;
}

bool Watchdog::has_stalled_step() const {
  return std::ranges::any_of(watches_, [&](const auto& each) {
    const Step* step = converter_.assembler().find(each.first);
    return step != nullptr && each.second.stalled_at > step->progress.last_activity;
  });
}

void Watchdog::watch_first_step(const Step& step, Nanos now) {
  const bool is_start_up = step.begin.first && step.begin.origin == Origin::Train;
  if (is_start_up) {
    int& fetches = converter_.totals().start_up_fetches;
    fetches = std::max(fetches, step.passes.fetches_since_call);
  }
  const bool is_under_way =
      is_start_up ? sampler_.start_up_work() >= kLongFirstStep
                  : step.begin.origin == Origin::Marked && now - step.root().start >= kLongFirstStep;
  if (is_under_way) {
    converter_.expect_results();
  }
}

void Watchdog::watch_overdue(Step& step, Nanos now) {
  const std::optional<Nanos> overdue_after = converter_.detector().overdue_after(step.name.text);
  if (!overdue_after || step.begin.first) {
    return;
  }
  const Nanos working = now - step.root().start - step.paused_time();
  const Nanos late = working - *overdue_after - (2 * converter_.costs().op_cost(step));
  if (!pausing(step) && late >= 0 && !std::exchange(step.recording.overdue, true)) {
    step.recording.records_ops = step.recording.records_ops || !planner_.options().level;
  }
}

void Watchdog::watch_budget(Step& step, Nanos now) {
  if (!step.recording.records_ops || watch(step).over_budget || step.begin.plan.keep == Keep::Requested ||
      converter_.costs().op_cost(step) <= planner_.allowance(step.name.text, now - step.root().start)) {
    return;
  }
  if (step.begin.origin == Origin::Window) {
    controls_.cut_window(step.begin.id, true);
  } else {
    watch(step).over_budget = step.recording.has_gaps = true;
    step.recording.records_ops = false;
    // Set here, so that kernel tracing stops even if `set_level` goes on observing ops for a heartbeat.
    controls_.set_level(step.begin.id, watch(step).level = Level::Steps);
  }
}

void Watchdog::watch_silence(Step& step, Nanos now) {
  if (is_resting(step)) {
    // Its consumer has gone, as a client of a stream does, and Python may not collect it for a long time.
    if (step.threads.yield && now - step.progress.last_activity >= stall_after_) {
      controls_.end_marked(step.begin.id);
    }
    return;
  }
  const Nanos timeout = pausing(step) ? std::max(stall_after_, kLongestPause) : stall_after_;
  const Nanos silent_since = std::max(step.progress.last_activity, step.progress.last_work_past_loop);
  if (now - silent_since >= timeout && watch(step).stalled_at < step.progress.last_activity) {
    const std::vector<ThreadStack> stacks = controls_.read_stacks(step.begin.python_thread, true);
    if (!went_idle(step, stacks.front())) {
      watch(step).stalled_at = now;
      const bool waits_for_data = step.phases.inside(Phase::Data) && controls_.read_busy_workers;
      converter_.report_stall(step, now, site_of(stacks.front()), format_stacks(stacks),
                              waits_for_data ? controls_.read_busy_workers() : std::vector<WorkerStack>());
    }
  }
}

void Watchdog::watch_left_behind(Step& step, Nanos now) {
  const Progress& progress = step.progress;
  if (converter_.assembler().has_several_loops() &&
      (progress.thread_has_exited ||
       (is_left_behind(step) && now - progress.last_activity >= stall_after_))) {
    controls_.end_loop(step.begin.id);
  }
  // The other steps would pay for this step's level for as long as it stays open.
  if (step.recording.records_ops && !planner_.options().level && is_left_behind(step) &&
      now - std::max(progress.last_work, step.root().start) >= kLongestIdleRecording) {
    step.recording.records_ops = false;
    step.recording.has_gaps = true;
  }
}

void Watchdog::watch_window(Step& step, Nanos now) {
  const bool was_split = step.progress.was_split;
  const Nanos age = now - (step.progress.planned_at != 0 ? step.progress.planned_at : step.root().start);
  const bool worked = step.progress.first_work != 0;
  if (step.begin.first) {
    const bool infers = converter_.assembler().infers();
    const bool ran = step.counts.model_ops >= kInferenceOps || step.phases.saw_backward() || infers;
    if ((worked || infers) && age >= (ran ? kWindowLength : kLongestStartUp)) {
      controls_.cut_window(step.begin.id, true);
    }
    return;
  }
  if (!worked) {
    planner_.add_idle_time(now - last_check_);
  }
  const bool idle = worked && step.recording.records_ops && step.progress.open_ops == 0 &&
                    now - step.progress.last_work >= kWindowIdle;
  // A window that is waiting for its first op has nothing to gain from a new plan.
  const bool full = (age >= kWindowLength && (worked || was_split || !step.recording.records_ops)) ||
                    step.tree.nodes.size() >= kWindowNodes;
  if (idle || full) {
    controls_.cut_window(step.begin.id, worked || was_split);
  }
}

// A forward pass without gradients opens no user range, and would look like a stall. So after some silence,
// ops are observed until one arrives as a heartbeat.
void Watchdog::set_level(Step& step, Nanos now) {
  const bool silent =
      !is_resting(step) && now - step.progress.last_activity >= std::min(kHeartbeatAfter, stall_after_ / 2);
  Level level = step.recording.records_ops || silent ? Level::Ops : Level::Steps;
  if (step.recording.records_ops) {
    level = std::max(level, step.begin.plan.level);
  }
  if (std::exchange(watch(step).level, level) != level) {
    controls_.set_level(step.begin.id, level);
  }
}

}  // namespace otelprof
