#include "diagnose/detector.h"

#include <algorithm>

#include "diagnose/causes.h"

namespace otelprof {
namespace {

std::optional<SlowStep> explain(const Step& step, const Baseline& baseline) {
  for (const Cause* cause : causes::kAll) {
    if (const Excess excess = cause->find(step, baseline); accounts_for(excess, step, baseline)) {
      const std::string times =
          format_duration(step.work_time()) + " against a usual " + format_duration(baseline.usual());
      return SlowStep{cause->label, baseline.usual(), times + "; " + excess.text, excess.stack};
    }
  }
  return std::nullopt;
}

Sampled activity_in(const StackSample& sample) {
  const std::string_view innermost = std::string_view(sample.stack).substr(0, sample.stack.find('\n'));
  if (innermost.ends_with(", in synchronize") && innermost.find("/torch/") != std::string_view::npos) {
    return Sampled::Synchronize;
  }
  return sample.inside_op ? Sampled::Op : Sampled::Python;
}

}  // namespace

Excess sampled_excess(const Step& step, const Baseline& baseline, Sampled doing, const char* before,
                      const char* between) {
  const StackSample* sample = step.evidence.longest_sample();
  if (sample == nullptr || sample->count < 2 || activity_in(*sample) != doing) {
    return {};
  }
  // A line may be sampled while it does its usual work, so its phase must have been slow too. Time in `other`
  // or `optimizer` may have been assigned to another phase since the sample.
  Nanos in_phase = baseline.excess(step, sample->phase);
  if (sample->phase == Phase::Other || sample->phase == Phase::Optimizer) {
    in_phase =
        std::max({in_phase, baseline.excess(step, Phase::Forward), baseline.excess(step, Phase::Optimizer)});
  }
  return {
      std::min(sample->time, in_phase),
      std::string(before) + " at least " + format_duration(sample->time) + " " + between + " " + sample->site,
      sample->stack};
}

std::optional<SlowStep> SlowStepDetector::check(const Step& step, Nanos cost) {
  // otelprof chooses the length of a window, so that says nothing about the job.
  if (step.begin.first || step.outcome.failure || step.recording.perturbed ||
      step.begin.origin == Origin::Window) {
    return std::nullopt;
  }
  Baseline& baseline = entry_for(baselines_, step.name.text).second;
  const bool is_slow = baseline.finds_slow(step, cost, slow_factor_);
  // Around an evaluation or a checkpoint there is work that no hook sees, such as computing scores.
  auto slow = is_slow && !baseline.has_unusual_pause(step) ? explain(step, baseline) : std::nullopt;
  baseline.add(step, cost, is_slow);
  return slow;
}

std::optional<Nanos> SlowStepDetector::overdue_after(std::string_view name) const {
  const auto found = baselines_.find(name);
  if (found == baselines_.end() || !found->second.ready()) {
    return std::nullopt;
  }
  // Halfway from usual to slow, so that sampling starts while the cause is still running.
  const Baseline& baseline = found->second;
  return baseline.usual() + ((baseline.slow_after(slow_factor_) - baseline.usual()) / 2);
}

}  // namespace otelprof
