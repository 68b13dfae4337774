#include "sources/kineto/partition.h"

#include <algorithm>
#include <span>

#include "model/step_boundaries.h"

namespace otelprof::kineto {
namespace {

constexpr size_t kWindowActivities = 10'000;

bool is_mark(const Activity& activity) {
  return activity.kind == Kind::Annotation && activity.name->starts_with(kStepPrefix);
}

// Joins device work to its launch, and returns the work that has none.
Activities join(const Activities& host, const Activities& device, Partition& partition) {
  std::unordered_map<int64_t, const Activity*> calls;
  std::unordered_map<int64_t, const Activity*> ops;
  for (const Activity* activity : device.empty() ? std::span<const Activity* const>() : host) {
    if (activity->kind == Kind::Runtime) {
      calls.try_emplace(activity->correlation, activity);
    } else if (activity->kind == Kind::Op || activity->kind == Kind::Annotation) {
      ops.try_emplace(activity->external_id, activity);
    }
  }
  Activities unlaunched;
  for (const Activity* work : device) {
    const auto call = work->correlation != 0 ? calls.find(work->correlation) : calls.end();
    // Some releases wrote the correlation id there too, and it then names an op only by chance.
    const bool names_op = work->external_id != 0 && work->external_id != work->correlation;
    const auto op = names_op ? ops.find(work->external_id) : ops.end();
    if (call != calls.end()) {
      partition.launched[call->second].push_back(work);
    } else if (op != ops.end() && op->second->start <= work->end) {
      partition.launched[op->second].push_back(work);
    } else {
      unlaunched.push_back(work);
    }
  }
  return unlaunched;
}

std::vector<ProfileStep> marked_steps(const Activities& host) {
  std::vector<ProfileStep> steps;
  for (const Activity* activity : host) {
    if (is_mark(*activity)) {
      steps.push_back(
          {.origin = Origin::Marked, .start = activity->start, .end = activity->end, .mark = activity});
    }
  }
  if (steps.size() > 1) {
    ProfileStep& last = steps.back();
    const ProfileStep& before = steps[steps.size() - 2];
    const auto ops_in = [&](const ProfileStep& step) {
      return std::ranges::count_if(host, [&](const Activity* each) {
        return each->kind == Kind::Op && step.start <= each->start && each->start < step.end;
      });
    };
    last.is_stub =
        last.end - last.start < (before.end - before.start) / 4 && 10 * ops_in(last) < ops_in(before);
  }
  return steps;
}

// Of ranges inside each other, as two engines' can be, the outermost is the step.
template <class Matches>
std::vector<ProfileStep> range_steps(const Activities& host, Matches matches) {
  std::vector<ProfileStep> steps;
  for (const Activity* activity : host) {
    // Older releases file user ranges under ops.
    const bool is_range = activity->kind == Kind::Annotation ||
                          (activity->kind == Kind::Op && activity->name->find("::") == std::string::npos);
    if (is_range && !is_mark(*activity) && (steps.empty() || activity->start >= steps.back().end) &&
        matches(*activity->name)) {
      steps.push_back(
          {.origin = Origin::Marked, .start = activity->start, .end = activity->end, .range = activity});
    }
  }
  return steps;
}

std::vector<ProfileStep> optimizer_steps(const Activities& host) {
  std::vector<ProfileStep> steps;
  StepBoundaries boundaries;
  for (bool has_gradients = false; const Activity* activity : host) {
    if (!steps.empty() && activity->start < steps.back().end) {
      continue;
    }
    if (activity->is_backward_node()) {
      has_gradients = true;
      boundaries.backward_began();
      // Optimizers of one class cannot be told apart, so each backward pass starts a new step.
      boundaries.batch_began();
    } else if (activity->kind == Kind::Annotation && activity->name->starts_with(kOptimizerStepPrefix)) {
      // A profile names only the optimizer's class. Gradients are applied once, so two steps after one
      // backward pass are taken for two optimizers.
      const auto optimizer = has_gradients ? activity->order : reinterpret_cast<uintptr_t>(activity->name);
      if (!boundaries.optimizer_stepped(optimizer).extends_previous) {
        steps.push_back(
            {.origin = Origin::Train, .start = steps.empty() ? host.front()->start : steps.back().end});
      }
      steps.back().end = activity->end;
    }
  }
  return steps;
}

// A file does not say whether the job had warmed up, unless the profiler has numbered its steps.
bool begins_with_start_up(const std::vector<ProfileStep>& steps) {
  constexpr Nanos kTimesAsLong = 3;
  if (steps.size() < 3 || (steps.front().mark != nullptr && !steps.front().mark->name->ends_with("#0"))) {
    return false;
  }
  std::vector<Nanos> times;
  std::ranges::transform(steps, std::back_inserter(times), [](auto& each) { return each.end - each.start; });
  std::ranges::sort(std::span(times).subspan(1));
  return times.front() > kTimesAsLong * times[(times.size() + 1) / 2];
}

class StepSplitter {
 public:
  StepSplitter(const Profile& profile, const Partition& joined, std::vector<ProfileStep> steps)
      : profile_(profile), joined_(joined), steps_(std::move(steps)) {}

  std::vector<ProfileStep> cut(const Activities& all) {
    auto next = all.begin();
    for (size_t step = 0; step <= steps_.size(); ++step) {
      const Nanos until = step < steps_.size() ? steps_[step].start : INT64_MAX;
      const auto gap_end = std::find_if(next, all.end(), [&](auto* each) { return each->start >= until; });
      const std::span<const Activity* const> gap(next, gap_end);
      const bool windows = steps_.empty() || (!follows_on(step) && holds_work(gap));
      if (windows) {
        add_windows(gap, until);
      }
      if (step < steps_.size() && (windows || step == 0)) {
        result_.push_back(steps_[step]);
      }
      std::ranges::for_each(windows ? gap.first(0) : gap, [&](auto* each) { place(each); });
      if (step == steps_.size()) {
        break;
      }
      if (!windows && step != 0) {
        result_.push_back(steps_[step]);
      }
      const Nanos end =
          std::min(steps_[step].end, step + 1 < steps_.size() ? steps_[step + 1].start : INT64_MAX);
      for (next = gap_end; next != all.end() && (*next)->start < end; ++next) {
        place(*next);
      }
    }
    return std::move(result_);
  }

 private:
  struct OpenOp {
    Nanos end = INT64_MIN;
    size_t step = 0;
  };

  // Between two steps the profiler does its own work, while other threads run on.
  [[nodiscard]] bool follows_on(size_t step) const {
    return step != 0 && step < steps_.size() && steps_[step].start - steps_[step - 1].end < kWindowLength;
  }

  [[nodiscard]] bool inside_op(const Activity& activity) const {
    const auto open = open_ops_.find(activity.thread);
    return profile_.is_host(activity) && open != open_ops_.end() && activity.start < open->second.end;
  }

  [[nodiscard]] bool holds_work(std::span<const Activity* const> gap) const {
    return gap.size() > kWindowActivities ||
           std::ranges::any_of(gap, [&](auto* each) { return each->kind == Kind::Op && !inside_op(*each); });
  }

  void add_windows(std::span<const Activity* const> gap, Nanos until) {
    const size_t first = result_.size();
    for (const Activity* activity : gap) {
      const bool open = result_.size() > first;
      if (!inside_op(*activity) && (!open || is_full(result_.back(), activity->start))) {
        if (open) {
          result_.back().end = std::min(result_.back().end, activity->start);
        }
        result_.push_back({.start = activity->start, .end = activity->start});
      }
      place(activity);
      if (result_.size() > first) {
        result_.back().end = std::min(std::max(result_.back().end, end_with_work(*activity)), until);
      }
    }
  }

  [[nodiscard]] Nanos end_with_work(const Activity& activity) const {
    const auto work = joined_.launched.find(&activity);
    return work == joined_.launched.end()
               ? activity.end
               : std::max(activity.end, std::ranges::max(work->second, {}, &Activity::end)->end);
  }

  static bool is_full(const ProfileStep& window, Nanos now) {
    return now - window.start >= kWindowLength ||
           window.host.size() + window.unlaunched.size() >= kWindowActivities;
  }

  // What an op calls stays with it, wherever the step boundary falls.
  void place(const Activity* activity) {
    if (!profile_.is_host(*activity)) {
      result_.back().unlaunched.push_back(activity);
    } else if (inside_op(*activity)) {
      result_[open_ops_[activity->thread].step].host.push_back(activity);
    } else {
      result_.back().host.push_back(activity);
      if (activity->kind == Kind::Op && !activity->async) {
        open_ops_[activity->thread] = {activity->end, result_.size() - 1};
      }
    }
  }

  const Profile& profile_;
  const Partition& joined_;
  std::vector<ProfileStep> steps_;
  std::vector<ProfileStep> result_;
  std::unordered_map<ThreadId, OpenOp> open_ops_;
};

}  // namespace

Partition partition(const Profile& profile, const StepRanges& ranges) {
  Activities host;
  Activities device;
  for (const Activity& activity : profile.activities) {
    (profile.is_host(activity) ? host : device).push_back(&activity);
  }
  std::ranges::sort(host, comes_first);
  std::ranges::sort(device, comes_first);
  Partition partition;
  const Activities unlaunched = join(host, device, partition);
  partition.device_end = device.empty() ? 0 : std::ranges::max(device, {}, &Activity::end)->end;
  std::vector<ProfileStep> steps =
      range_steps(host, [&](std::string_view name) { return ranges.matches(name); });
  if (steps.empty()) {
    steps = range_steps(host, is_engine_range);
  }
  if (steps.empty()) {
    steps = marked_steps(host);
  }
  if (steps.empty()) {
    steps = optimizer_steps(host);
  }
  if (begins_with_start_up(steps)) {
    steps.front().is_start_up = true;
  }
  std::erase_if(host, [](const Activity* activity) { return is_mark(*activity); });
  Activities all;
  std::ranges::merge(host, unlaunched, std::back_inserter(all), comes_first);
  partition.steps = StepSplitter(profile, partition, std::move(steps)).cut(all);
  return partition;
}

}  // namespace otelprof::kineto
