// A cause must account for at least half of the time that a step took beyond the usual. If none
// does, the cause is unknown.
#include <algorithm>

#include "convert/judge.h"

namespace otelprof {
namespace {

Nanos time_in(const Step& step, Phase phase) { return step.phases.times()[index(phase)]; }

Nanos excess_in(const Step& step, const Baseline& baseline, Phase phase) {
  return time_in(step, phase) - baseline.usual(phase);
}

Finding find_in_phases(const Step& step, const Baseline& baseline) {
  const auto excess = [&](Phase phase) { return excess_in(step, baseline, phase); };
  const Phase phase = std::ranges::max(kWaits, {}, excess);
  const std::string time = format_duration(time_in(step, phase));
  switch (phase) {
    case Phase::Data: return {Cause::Data, excess(phase), "waited " + time + " for the DataLoader"};
    case Phase::Gc: return {Cause::Gc, excess(phase), "Python's garbage collector ran for " + time};
    case Phase::Compile:
      return {Cause::Compile, excess(phase),
              "torch.compile ran for " + time +
                  (step.compile_reason.empty() ? "" : ", because " + step.compile_reason)};
    default:
      return {Cause::Collective, excess(phase),
              "waited " + time + " for other ranks in " + step.last_collective};
  }
}

// Only time that was recorded can be blamed on an op or a kernel.
Finding find_worst(Cause cause, const std::unordered_map<const Name*, OpTotal>& totals,
                   Nanos OpTotal::* measure, const UsualTimes& usual_times) {
  Finding worst{.cause = cause};
  Nanos all = 0;
  for (const auto& [name, total] : totals) {
    const std::optional<Nanos> usual = usual_times.of(name->text);
    if (!usual) {
      return {};
    }
    const Nanos excess = name->collective_kernel ? 0 : total.*measure - *usual;
    all += excess;
    if (excess > worst.excess) {
      worst.excess = excess;
      worst.text =
          (cause == Cause::Gpu ? "the kernel " : "") + name->text + " took " +
          format_duration(total.*measure) +
          (*usual > 0 ? ", against a usual " + format_duration(*usual) : ", and does not usually run");
    }
  }
  // An oversized batch slows several, and the worst of them stands for the rest.
  if (all > worst.excess + (worst.excess / 2) && all < 4 * worst.excess) {
    worst.text += (cause == Cause::Gpu ? ", and others " : ", and other ops ") +
                  format_duration(all - worst.excess) + " more than usual";
    worst.excess = all;
  }
  return worst;
}

// A host runs ahead of its device, and often waits only in the next step.
Finding find_in_overhang(const Step& /*step*/, const Baseline& baseline) {
  Finding finding = baseline.overhang();
  finding.text += ", in work that the step before had launched";
  return finding;
}

Finding find_in_device_lag(const Step& step, const Baseline& baseline) {
  const bool shared = step.last_collective.starts_with("nccl") && step.capture != Capture::Whole;
  return {Cause::Gpu, step.device_timing.behind - baseline.usual_device_lag(),
          "waited " + format_duration(step.device_timing.behind) + " for the GPU" +
              (shared ? ", or through it for other ranks" : "")};
}

Finding find_in_ops(const Step& step, const Baseline& baseline) {
  return find_worst(Cause::Op, step.ops, &OpTotal::self, baseline.ops());
}

bool is_in_sync(const Sighting& sighting) {
  const std::string_view innermost = std::string_view(sighting.stack).substr(0, sighting.stack.find('\n'));
  return innermost.ends_with(", in synchronize") && innermost.find("/torch/") != std::string_view::npos;
}

Finding find_in_sightings(const Step& step, const Baseline& baseline) {
  if (step.sightings.empty()) {
    return {};
  }
  const Sighting& most = *std::ranges::max_element(step.sightings, {}, &Sighting::time);
  // A line can be sampled while it does its usual work, after the delay is over.
  Nanos phase_excess = excess_in(step, baseline, most.phase);
  if (most.phase == Phase::Other || most.phase == Phase::Optimizer) {
    phase_excess = std::max(phase_excess, excess_in(step, baseline, Phase::Forward));
  }
  if (most.phase == Phase::Other) {
    phase_excess = std::max(phase_excess, excess_in(step, baseline, Phase::Optimizer));
  }
  const Nanos excess = most.samples > 1 ? std::min(most.time, phase_excess) : 0;
  const std::string time = "at least " + format_duration(most.time);
  if (is_in_sync(most)) {
    return {Cause::Gpu, excess, "waited " + time + " for the GPU at " + most.site, most.stack};
  }
  if (most.inside_op) {
    return {Cause::Op, excess, "spent " + time + " in an op called at " + most.site, most.stack};
  }
  return {Cause::Code, excess, "spent " + time + " at " + most.site, most.stack};
}

}  // namespace

Finding find_in_kernels(const Step& step, const Baseline& baseline) {
  return find_worst(Cause::Gpu, step.kernels, &OpTotal::device, baseline.kernels());
}

Verdict explain(const Step& step, const Baseline& baseline) {
  const Nanos excess = step.work_time() - baseline.usual();
  Finding finding{.text = "no one phase, op or line accounts for the difference"};
  for (const auto find : {find_in_phases, find_in_kernels, find_in_overhang, find_in_device_lag, find_in_ops,
                          find_in_sightings}) {
    if (Finding found = find(step, baseline); 2 * found.excess >= excess) {
      finding = std::move(found);
      break;
    }
  }
  return {.cause = finding.cause,
          .usual = baseline.usual(),
          .explanation = format_duration(step.work_time()) + " against a usual " +
                         format_duration(baseline.usual()) + "; " + finding.text,
          .stack = finding.stack};
}

}  // namespace otelprof
