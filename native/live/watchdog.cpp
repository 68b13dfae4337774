#include "live/watchdog.h"

#include <algorithm>
#include <utility>

namespace otelprof {
namespace {

constexpr Nanos kSamplePeriod = 5 * kMillisecond;
// The period grows to this part of the time overdue, so a long wait costs few samples.
constexpr Nanos kSampleBackoff = 16;
constexpr size_t kMaxSightings = 64;

constexpr Nanos kHeartbeatAfter = 5 * kSecond;
// Saving and compiling are silent by nature, and slow on large models.
constexpr Nanos kLongestPause = 1800 * kSecond;

constexpr Nanos kWindowLength = kSecond;
constexpr Nanos kWindowIdle = 50 * kMillisecond;
constexpr size_t kWindowNodes = 100'000;
// With no optimizer, start-up is over once a model has run, or at the latest after this long.
constexpr uint64_t kInferenceOps = 16;
constexpr Nanos kLongestStartUp = 30 * kSecond;

bool pausing(const Step& step) { return step.phases.pause() != Phase::Other; }

}  // namespace

Watchdog::Watchdog(Converter& converter, Planner& planner, StepControls controls, Nanos stall_after)
    : converter_(converter), planner_(planner), controls_(std::move(controls)), stall_after_(stall_after) {}

void Watchdog::patrol(Nanos now) {
  const bool trains = converter_.assembler().trains();
  for (const auto& [id, open] : converter_.assembler().open_steps()) {
    Step& step = *open;
    if (step.begin.origin == Origin::Window || (step.begin.first && !trains)) {
      watch_window(step, now);
    } else {
      watch_overdue(step, now);
      watch_silence(step, now);
    }
    watch_budget(step, now);
    set_level(step, now);
  }
  last_patrol_ = now;
}

void Watchdog::watch_overdue(Step& step, Nanos now) {
  const std::optional<Nanos> overdue_after = converter_.judge().overdue_after(step.name.text);
  if (!overdue_after || step.begin.first) {
    return;
  }
  const Nanos working = now - step.root().start - step.phases.times()[index(Phase::Checkpoint)];
  const Nanos late = working - *overdue_after - (2 * converter_.costs().op_cost(step));
  if (pausing(step) || step.phases.saw_evaluation() || (late < 0 && !step.watch.overdue)) {
    step.watch.last_sample = now;
    return;
  }
  if (!std::exchange(step.watch.overdue, true)) {
    step.watch.last_sample = now;
    step.records_ops = step.records_ops || !planner_.options().level;
  }
  if (now >= step.watch.next_sample) {
    step.watch.next_sample = now + std::max(kSamplePeriod, late / kSampleBackoff);
    sample(step, now);
  }
}

void Watchdog::sample(Step& step, Nanos now) {
  const Nanos time = now - std::exchange(step.watch.last_sample, now);
  const ThreadStack stack = controls_.read_stacks(step.begin.python_thread, false).front();
  if (stack.frames.empty()) {
    return;
  }
  Sighting sighting{.site = site_of(stack),
                    .stack = format_stack(stack),
                    .phase = step.phases.current(),
                    .inside_op = controls_.is_inside_op(step.root().thread)};
  auto known = std::ranges::find_if(step.sightings, [&](const Sighting& other) {
    return other.site == sighting.site && other.phase == sighting.phase &&
           other.inside_op == sighting.inside_op;
  });
  if (known == step.sightings.end()) {
    if (step.sightings.size() == kMaxSightings) {
      step.sightings.erase(std::ranges::min_element(step.sightings, {}, &Sighting::time));
    }
    known = step.sightings.insert(step.sightings.end(), std::move(sighting));
  }
  ++known->samples;
  known->time += time;
  known->last_seen = now;
}

void Watchdog::watch_budget(Step& step, Nanos now) {
  if (!step.records_ops || step.watch.over_budget || step.begin.plan.keep == Keep::Requested ||
      converter_.costs().op_cost(step) <= planner_.allowance(step.name.text, now - step.root().start)) {
    return;
  }
  if (step.begin.origin == Origin::Window) {
    controls_.cut_window(step.begin.id, true);
  } else {
    step.watch.over_budget = step.has_gaps = true;
    step.records_ops = false;
    // A heartbeat may raise it again at once, but for ops alone.
    controls_.set_level(step.begin.id, step.watch.level = Level::Steps);
  }
}

void Watchdog::watch_silence(Step& step, Nanos now) {
  const Nanos patience = pausing(step) ? std::max(stall_after_, kLongestPause) : stall_after_;
  if (now - step.last_activity >= patience && step.watch.stalled_at < step.last_activity) {
    step.watch.stalled_at = now;
    const std::vector<ThreadStack> stacks = controls_.read_stacks(step.begin.python_thread, true);
    converter_.report_stall(step, now, site_of(stacks.front()), format_stacks(stacks));
  }
}

void Watchdog::watch_window(Step& step, Nanos now) {
  const Nanos age = now - step.root().start;
  const bool worked = step.first_work != 0;
  if (step.begin.first) {
    const bool ran = step.model_ops >= kInferenceOps || step.phases.saw_backward();
    if (worked && age >= (ran ? kWindowLength : kLongestStartUp)) {
      controls_.cut_window(step.begin.id, true);
    }
    return;
  }
  if (!worked) {
    planner_.earn(now - last_patrol_);
  }
  const bool idle = worked && step.records_ops && step.open_ops == 0 && now - step.last_work >= kWindowIdle;
  // A window that is waiting for its first op has nothing to gain from a new plan.
  const bool full =
      (age >= kWindowLength && (worked || !step.records_ops)) || step.nodes.size() >= kWindowNodes;
  if (idle || full) {
    controls_.cut_window(step.begin.id, worked);
  }
}

// A forward pass without gradients opens no user range. So a silent step has its ops observed until
// one comes, as a heartbeat.
void Watchdog::set_level(Step& step, Nanos now) {
  const bool silent = now - step.last_activity >= std::min(kHeartbeatAfter, stall_after_ / 2);
  Level level = step.records_ops || silent ? Level::Ops : Level::Steps;
  if (step.records_ops) {
    level = std::max(level, step.begin.plan.level);
  }
  if (std::exchange(step.watch.level, level) != level) {
    controls_.set_level(step.begin.id, level);
  }
}

}  // namespace otelprof
