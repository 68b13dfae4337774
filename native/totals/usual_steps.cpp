#include "totals/usual_steps.h"

#include "diagnose/baseline.h"

namespace otelprof {
namespace {

constexpr size_t kMaxOps = 512;
constexpr size_t kMaxRanges = 128;
constexpr size_t kMaxModules = 512;
constexpr size_t kMaxLines = 128;
constexpr size_t kMaxWorkerLines = 32;
constexpr size_t kMaxKinds = 16;

bool is_usual(const Step& step) { return step.is_measured() && !step.outcome.slow; }

void add_ops(const OpTotals& step, SortedMap<OpTotal>& totals) {
  for (const auto& [name, total] : step) {
    totals[name->text] += total;
  }
  keep_costliest(totals, kMaxOps, cost_of);
}

// torch's own ranges around a fetch or an optimizer are shown as phases.
bool is_users_range(const Node& node) {
  return node.kind == Kind::Annotation && !node.async &&
         (node.name->marks == Phase::Other || node.name->labels != Phase::Other);
}

std::string inference_kind(const Step& step) {
  const StepKind kind = step.kind();
  std::string only;
  if (kind.prefills != kind.decodes && step.time_in(Phase::Prefill) + step.time_in(Phase::Decode) > 0) {
    only = kind.prefills ? ", prefill alone" : ", decode alone";
  }
  return kind.model != 0 ? step.inference.model_name + only : "";
}

void add_batches(const Step& step, UsualSteps& usual) {
  for (const auto& [site, inner, is_running] : step.evidence.worker_samples) {
    usual.worker_lines[site] += {inner, is_running ? 1U : 0U, is_running ? 0U : 1U};
    keep_costliest(usual.worker_lines, kMaxWorkerLines,
                   [](const WorkerLine& each) { return each.running + each.blocked; });
  }
  if (step.evidence.padding.positions != 0 && step.time_in(Phase::Eval) == 0) {
    usual.padding += step.evidence.padding;
    ++usual.with_tokens;
  }
}

void add_timing(const DeviceTiming& timing, UsualSteps& usual) {
  usual.timed_device = "cuda:" + std::to_string(timing.device);
  if (timing.is_divided) {
    ++usual.timed_on_device;
    add_times(usual.device_phases, timing.phases);
  }
  if (timing.paces_step) {
    ++usual.paced_by_device;
    add_times(usual.host_bound, timing.idle);
  }
}

}  // namespace

void UsualSteps::add(const Step& step, uint64_t ordinal) {
  if (!is_usual(step)) {
    return;
  }
  ++steps;
  add_times(phases, step.phases.times());
  if (step.evidence.input.elements > largest_input.elements) {
    largest_input = step.evidence.input;
  }
  if (step.gpu.timing.phases != PhaseTimes{} && step.paused_time() == 0) {
    add_timing(step.gpu.timing, *this);
  }
  for (const Node& node : step.tree.nodes) {
    if (is_users_range(node)) {
      ranges[node.name->text] += {1, node.duration()};
      keep_costliest(ranges, kMaxRanges, cost_of);
    }
  }
  for (const StackSample& sample : step.evidence.samples) {
    const SampledLine line(sample, step);
    if (const auto [known, is_new] = lines.try_emplace(line.key(), line); !is_new) {
      known->second += line;
    }
  }
  keep_costliest(lines, kMaxLines, [](const SampledLine& each) { return each.time; });
  lines.erase("other");
  add_batches(step, *this);
  const std::pair key{step.kind(), step.time_in(Phase::Eval) > 0};
  if (kinds.size() < kMaxKinds || kinds.contains(key)) {
    KindTotal& kind = kinds[key];
    const uint64_t period = kind.steps++ > 0 ? ordinal - kind.last : 0;
    // A slow step is missing here, so twice the period counts too.
    const bool repeats = kind.period != 0 && period % kind.period == 0 && period <= 2 * kind.period;
    kind.repeats = repeats ? kind.repeats + 1 : 0;
    kind.period = repeats ? kind.period : period;
    kind.last = ordinal;
    kind.counts = step.counts;
    kind.inference = inference_kind(step);
    kind.evaluates = key.second;
    add_times(kind.phases, step.phases.times());
  }
}

void UsualSteps::remove(const UsualSteps& share) {
  const auto subtract = [](PhaseTimes& from, const PhaseTimes& times) {
    std::ranges::transform(from, times, from.begin(), std::minus());
  };
  const auto for_each_in = [](auto& own, const auto& its, auto take) {
    for (const auto& [key, value] : its) {
      if (const auto found = own.find(key); found != own.end() && !take(found->second, value)) {
        own.erase(found);
      }
    }
  };
  steps -= share.steps;
  timed_on_device -= share.timed_on_device;
  paced_by_device -= share.paced_by_device;
  subtract(phases, share.phases);
  subtract(device_phases, share.device_phases);
  subtract(host_bound, share.host_bound);
  for_each_in(lines, share.lines, [](auto& line, auto& part) { return (line.time -= part.time) > 0; });
  for_each_in(ranges, share.ranges, [](OpTotal& range, const OpTotal& part) {
    range.calls -= std::min(range.calls, part.calls);
    return (range.self -= part.self) > 0;
  });
  for_each_in(kinds, share.kinds, [&](KindTotal& kind, const KindTotal& part) {
    subtract(kind.phases, part.phases);
    return --kind.steps > 0;
  });
}

void UsualSteps::add_sample(const Step& step) {
  // The ops of an evaluation or a compilation are not the step's.
  if (!is_usual(step) || !step.fully_recorded() || step.counts.compilations != 0 ||
      step.time_in(Phase::Eval) > 0) {
    return;
  }
  // The first steps have no baseline, and may still be warming up.
  const Nanos mean = sampled.steps != 0 ? sampled.time / static_cast<Nanos>(sampled.steps) : 0;
  if (kinds.size() == 1 && steps <= Baseline::kMinSteps && mean > (2 * step.work_time()) + kLeastExcess) {
    sampled = {};
  }
  ++sampled.steps;
  sampled.with_kernels += step.gpu.launches != 0 ? 1 : 0;
  sampled.time += step.work_time();
  add_ops(step.ops, sampled.ops);
  add_ops(step.gpu.kernels, sampled.kernels);
  if (step.is_deep()) {
    ++sampled.deep_steps;
    sampled.deep_with_kernels += step.gpu.launches != 0 ? 1 : 0;
    sampled.flops += step.counts.flops;
    add_modules(step, sampled.modules);
    keep_costliest(sampled.modules, kMaxModules,
                   [](const ModuleTotal& each) { return each.forward + each.backward; });
    // Modules enclose each other, so a sum of the rest means nothing.
    sampled.modules.erase("other");
  }
}

}  // namespace otelprof
