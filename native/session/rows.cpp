#include "session/rows.h"

#include <algorithm>

#include "totals/collectives.h"
#include "totals/usual_steps.h"

namespace otelprof {
namespace {

constexpr size_t kLinesInRow = 12;
constexpr size_t kOpsInRow = 8;

using Times = std::vector<std::pair<std::string_view, Nanos>>;

template <class Labels, class Values>
Times without_zeros(const Labels& labels, const Values& values) {
  Times times;
  for (size_t at = 0; at < labels.size(); ++at) {
    if (values[at] != 0) {
      times.emplace_back(labels[at], values[at]);
    }
  }
  return times;
}

Times costliest_ops(const Step& step) {
  Times ops;
  // The host's time in an op is mostly waiting while its device is behind.
  if (step.fully_recorded() && (step.gpu.launches != 0 || 2 * step.device_time() <= step.work_time())) {
    for (const auto& [name, total] : step.ops) {
      ops.emplace_back(name->text, 2 * step.device_time() > step.work_time() ? total.device : cost_of(total));
    }
  }
  std::ranges::sort(ops, std::greater(), &Times::value_type::second);
  ops.resize(std::min(ops.size(), kOpsInRow));
  return ops;
}

Times most_kept(const Step& step) {
  const auto most =
      std::ranges::max_element(step.memory.kept, {}, [](const auto& each) { return each.second; });
  return step.recording.follows_deep_step && most != step.memory.kept.end() && most->second > 0 ? Times{*most}
                                                                                                : Times{};
}

struct WrittenLine {
  const SampledLine& line;
  std::string_view phase;
};

void write(Json& out, const WrittenLine& written) {
  const auto& [line, phase] = written;
  out.array(line.site, line.inner, line.thread, phase, line.in_model, line.time);
}

}  // namespace

void write(Json& out, const CollectiveSums& sums) {
  out.array(sums.group, sums.kind, sums.group_size, sums.calls, sums.bytes, sums.time, sums.times);
}

std::vector<std::string_view> phase_labels(const std::vector<std::string>& own_phases) {
  std::vector<std::string_view> labels(kPhaseLabels.begin(), kPhaseLabels.end());
  labels.insert(labels.end(), own_phases.begin(), own_phases.end());
  return labels;
}

LabelledLines::LabelledLines(std::vector<SampledLine> all, const std::vector<std::string_view>& labels,
                             size_t most)
    : lines(std::move(all)), labels(labels) {
  std::ranges::sort(lines, std::greater(), &SampledLine::time);
  lines.resize(std::min(lines.size(), most));
}

void write(Json& out, const LabelledLines& labelled) {
  std::vector<WrittenLine> lines;
  lines.reserve(labelled.lines.size());
  for (const SampledLine& line : labelled.lines) {
    lines.push_back({line, labelled.labels.at(index(line.phase))});
  }
  out.value(lines);
}

std::string_view outcome_of(const Step& step) {
  if (step.begin.first || step.outcome.failure) {
    return step.outcome.failure ? "failed" : "start_up";
  }
  if (step.gpu.timing.is_untimed) {
    return "untimed";
  }
  return step.outcome.slow ? step.outcome.slow->cause : "";
}

std::string row_of(const Step& step, Nanos unix_offset, const std::vector<std::string>& own_phases) {
  const std::vector<std::string_view> labels = phase_labels(own_phases);
  const Evidence& evidence = step.evidence;
  std::vector<SampledLine> lines;
  lines.reserve(evidence.samples.size());
  for (const StackSample& sample : evidence.samples) {
    lines.emplace_back(sample, step);
  }
  uint64_t on_device = 0;
  for (const DeviceMemory& device : step.gpu.memory) {
    on_device = std::max(on_device, device.allocated);
  }
  const StepKind kind = step.kind();
  std::vector<uint64_t> kind_numbers{kind.optimizers, kind.backward_passes, kind.no_grad_passes};
  if (kind.model != 0) {
    kind_numbers.insert(kind_numbers.end(), {kind.model, kind.prefills ? 1U : 0U, kind.decodes ? 1U : 0U});
  }
  const Tokens tokens = step.inference.tokens.value_or(Tokens{});
  return json_object(
      "number", step.begin.number, "name", step.name.text, "end_unix_ns", step.span().end + unix_offset,
      "device_ns", step.device_time(), "time_ns", step.work_time(), "outcome", outcome_of(step), "kind",
      kind_numbers, "phases_ns", without_zeros(labels, step.phases.times()), "cpu_ns", evidence.host.cpu,
      "waits_ns", without_zeros(kHostWaitLabels, evidence.host.waits), "resident_bytes", evidence.resident,
      "children_bytes", evidence.in_children, "device_bytes", on_device, "elements", evidence.input.elements,
      "input_tokens", tokens.input, "output_tokens", tokens.output, "epoch_workers", evidence.epoch_workers,
      "evaluated_a_loader", evidence.evaluated_a_loader, "lines",
      LabelledLines(std::move(lines), labels, kLinesInRow), "ops_ns", costliest_ops(step), "kept_bytes",
      most_kept(step), "collectives", collectives_of(step), "steps", step.begin.remainder ? 0 : 1);
}

}  // namespace otelprof
