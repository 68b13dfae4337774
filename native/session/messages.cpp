#include "session/messages.h"

#include <algorithm>

#include "base/json_writer.h"
#include "model/inputs.h"
#include "session/rows.h"

namespace otelprof {
namespace {

template <class Labels, class Values>
auto by_label(const Labels& labels, const Values& values) {
  std::vector<std::pair<std::string_view, typename Values::value_type>> pairs;
  pairs.reserve(labels.size());
  for (size_t at = 0; at < labels.size(); ++at) {
    pairs.emplace_back(labels[at], values[at]);
  }
  return pairs;
}

}  // namespace

void write(Json& out, const TraceId& id) {
  std::string hex;
  if (id) {
    const std::array halves{__builtin_bswap64(id.high), __builtin_bswap64(id.low)};
    append_hex(hex, {reinterpret_cast<const char*>(halves.data()), sizeof halves});
  }
  out.value(hex);
}

void write(Json& out, const MemorySummary& memory) {
  const Footprint footprint = memory.footprint.value_or(Footprint{});
  out.object("parameter_bytes", footprint.parameters, "gradient_bytes", footprint.gradients,
             "optimizer_state_bytes", footprint.optimizer_state, "activation_bytes", memory.activations,
             "peak_bytes", memory.peak, "peak_op", memory.peak_op, "peak_module", memory.peak_module,
             "peak_device", memory.peak != 0 ? device_name(memory.peak_device) : "");
}

void write(Json& out, const OutOfMemory& failed) {
  out.object("device", device_name(failed.device), "requested_bytes", failed.bytes, "allocated_bytes",
             failed.held.allocated, "reserved_bytes", failed.held.reserved, "free_bytes", failed.free,
             "capacity_bytes", failed.capacity);
}

void write(Json& out, const CallsInARow& calls) {
  const ModelCall call = calls.last.value_or(ModelCall{});
  const InputSize earlier = calls.like_last();
  InputSize last;
  last.add(call);
  out.object("earlier", earlier.calls, "earlier_shape", earlier.elements != 0 ? earlier.shape() : "",
             "last_shape", last.elements != 0 ? last.shape() : "", "with_grad", call.with_grad);
}

void write(Json& out, const Holder& holder) {
  out.object("category", kCategoryLabels[index(holder.category)], "bytes", holder.bytes, "site", holder.site,
             "library_site", holder.library_site, "op", holder.op, "module", holder.module, "shape",
             holder.shape, "blocks", holder.blocks);
}

void write(Json& out, const MemoryPoint& point) { out.array(point.offset, point.bytes, point.scaling); }

void write(Json& out, const Peak& peak) {
  out.object("device", device_name(peak.device), "bytes", peak.top.total(), "holders", peak.holders, "step",
             peak.number, "offset_ns", peak.top.offset, "step_ns", peak.duration, "phase", peak.phase, "op",
             peak.op, "module", peak.module, "input_shape", peak.input_shape, "scaling_bytes",
             peak.top.scaling, "layers_bytes", peak.in_layers, "one_layer_bytes", peak.in_one_layer, "curve",
             peak.curve);
}

void write(Json& out, const Footprint& footprint) {
  out.object("parameter_bytes", footprint.parameters, "gradient_bytes", footprint.gradients,
             "optimizer_state_bytes", footprint.optimizer_state, "trainable_bytes", footprint.trainable);
}

void write(Json& out, const OpTotal& total) {
  out.object("calls", total.calls, "self_ns", total.self, "gpu_ns", total.device);
}

void write(Json& out, const Longest& longest) {
  out.array(longest.interval.start, longest.interval.end, longest.trace);
}

void write(Json& out, const HostCost& cost) {
  out.object("kind", cost.kind, "name", cost.name, "call", cost.call, "site", cost.site, "count", cost.count,
             "time_ns", cost.time, "amount", cost.amount, "longest", cost.longest);
}

// The costliest few, and then the sum of the others, which has no kind.
std::vector<HostCost> costliest_of(const SortedMap<HostCost>& table) {
  constexpr size_t kShown = 24;
  std::vector<HostCost> costs;
  costs.reserve(table.size());
  for (const auto& [key, cost] : table) {
    costs.push_back(cost);
  }
  std::ranges::sort(costs, std::greater(),
                    [](const HostCost& each) { return each.kind.empty() ? -1 : each.time; });
  HostCost others;
  for (; costs.size() > kShown; costs.pop_back()) {
    others += costs.back();
  }
  if (others.count != 0) {
    costs.push_back(others);
  }
  return costs;
}

void write(Json& out, const DeviceWaits& waits) {
  out.object("steps", waits.steps, "time_ns", waits.time, "busy_ns", waits.busy, "exposed_ns", waits.exposed,
             "gaps", costliest_of(waits.gaps), "small_kernels", costliest_of(waits.small_kernels), "syncs",
             costliest_of(waits.syncs), "pageable_copies", costliest_of(waits.pageable_copies), "kernels",
             costliest_of(waits.kernels), "longest_exposed", waits.longest_exposed);
}

void write(Json& out, const DeviceTotals::Device& device) {
  const std::map<std::string_view, Nanos> breakdown{
      {"span_ns", device.span},
      {"idle_ns", std::max<Nanos>(device.span - device.busy.length, 0)},
      {"compute_ns", device.compute.length},
      {"communication_ns", device.communication.length},
      {"overlap_ns", device.compute.length + device.communication.length - device.either.length}};
  out.object("busy_ns", device.busy.length, "observed_ns", device.observed, "breakdown", breakdown, "waits",
             device.waits);
}

void write(Json& out, const DeviceMemory& memory) {
  out.object("allocated_bytes", memory.allocated, "reserved_bytes", memory.reserved, "peak_bytes",
             memory.peak, "capacity_bytes", memory.capacity);
}

void write(Json& out, const Losses::Counts::value_type& loss) {
  out.array(loss.first.first, loss.first.second, loss.second);
}

void write(Json& out, const Distribution& times) {
  std::vector<std::array<int64_t, 2>> pairs;
  for (const auto& [time, count] : times.counts()) {
    pairs.push_back({time, static_cast<int64_t>(count)});
  }
  out.value(pairs);
}

void write(Json& out, const TokenTimes& times) {
  out.object("buckets", times.histogram.buckets, "sum_ns", times.histogram.sum, "times_ns", times.times);
}

void write(Json& out, const HostMemory& memory) {
  out.object("resident_bytes", memory.resident, "peak_bytes", memory.peak, "mapped_bytes", memory.mapped,
             "first_mapped_bytes", memory.first_mapped);
}

void write(Json& out, const OpenStep& step) {
  out.object("name", step.name, "number", step.number, "site", step.progress.site, "handling",
             step.progress.handling, "waits_for_ranks", step.waits_for_ranks);
}

// A step name's totals, with the labels of the phases. The labels depend on the job.
struct PhasedTotals {
  const StepTotals& totals;
  const std::vector<std::string_view>& labels;
};

void write(Json& out, const PhasedTotals& phased) {
  const auto& [totals, labels] = phased;
  out.object("steps", totals.steps, "buckets", totals.histogram.buckets, "histogram_sum_ns",
             totals.histogram.sum, "phases_ns", by_label(labels, totals.phases), "start_up_ns",
             by_label(labels, totals.start_up), "slow", totals.slow, "lost_ns", totals.lost, "allocator_ns",
             totals.in_allocator, "with_graphs", totals.with_graphs, "sampled",
             by_label(kLevelLabels, totals.sampled), "ops", totals.ops.series, "kernels",
             totals.kernels.series, "counters", totals.counters, "memory", totals.memory, "longest_ns",
             totals.longest, "first_number", totals.first_number, "times_ns", totals.times, "has_label",
             totals.has_label, "functions_ns", totals.functions, "gpu_phases_ns",
             by_label(labels, totals.device_phases), "first_token", totals.first_token, "per_output_token",
             totals.per_output_token, "peaks", totals.peaks, "least_held_bytes", totals.least_held);
}

void write(Json& out, const StuckWorker& worker) {
  out.object("is_running", worker.is_running, "is_forked", worker.is_forked, "site", worker.site, "frames",
             worker.frames);
}

void write(Json& out, const Incident& incident) {
  out.object(
      "kind", kKeepLabels[index(incident.kind)], "step_name", incident.step_name, "number", incident.number,
      "end_unix_ns", incident.unix_end, "duration_ns", incident.duration, "usual_ns", incident.usual,
      "collective_ns", incident.collective, "cause", incident.cause, "explanation", incident.explanation,
      "trace_id", incident.trace, "has_parent", incident.has_parent, "detail", incident.detail, "blamed",
      incident.blamed, "error_type", incident.error_type, "handling", incident.handling, "waits_for_ranks",
      incident.waits_for_ranks, "site", incident.site, "out_of_batches", incident.out_of_batches,
      "after_loop", incident.after_loop, "workers", incident.workers, "memory",
      incident.memory.bytes != 0 ? std::optional(incident.memory) : std::nullopt, "held_before_bytes",
      incident.held_before, "footprint",
      incident.memory.bytes != 0 ? std::optional(incident.footprint) : std::nullopt, "input_shape",
      incident.input_shape, "phase", incident.phase, "peaks", incident.peaks, "library_site",
      incident.library_site, "calls", incident.calls.last ? std::optional(incident.calls) : std::nullopt);
}

void write(Json& out, const Exemplar& exemplar) {
  out.array(exemplar.step_name, exemplar.duration, exemplar.unix_time, exemplar.slow, exemplar.first_token,
            exemplar.per_output_token);
}

// A line outside steps, with the label of its phase.
struct PhasedLine {
  const RunLine& line;
  std::string_view phase;
};

void write(Json& out, const PhasedLine& phased) {
  const RunLine& line = phased.line;
  out.array(line.site, line.library_site, phased.phase,
            kActivityLabels.at(static_cast<size_t>(line.activity)), line.time, line.gaps);
}

std::string to_json(const Snapshot& snapshot) {
  const Totals& totals = snapshot.totals;
  const std::vector<std::string_view> labels = phase_labels(snapshot.own_phases);
  std::map<std::string_view, PhasedTotals> steps;
  for (const auto& [name, each] : totals.steps) {
    steps.emplace(name, PhasedTotals{each, labels});
  }
  std::map<std::string_view, std::vector<PhasedLine>> run_lines;
  for (const auto& [part, lines] : snapshot.run_lines) {
    for (const RunLine& line : lines) {
      run_lines[part].push_back({line, labels.at(index(line.phase))});
    }
  }
  return json_object(
      "run_lines", run_lines, "request_times_ns", totals.requests, "start_up_fetches",
      totals.start_up_fetches, "steps", steps, "run_ns", snapshot.run_time, "timed_work", totals.timed_work,
      "incidents", totals.incidents, "dropped", snapshot.losses.counts(), "devices", totals.gpu.devices,
      "device_memory", totals.gpu.memory, "out_of_memory", snapshot.out_of_memory, "work", snapshot.work,
      "last_number", totals.last_number, "last_step_unix_ns", totals.last_unix_end, "last_activity_unix_ns",
      snapshot.last_unix_activity, "pause",
      snapshot.pause == Phase::Other ? "" : kPhaseLabels[index(snapshot.pause)], "stalled", snapshot.stalled,
      "compilations", totals.compilations, "stalls", totals.stalls, "overhead_ns", totals.overhead,
      "start_up_overhead_ns", totals.start_up_overhead, "own_threads_cpu_ns", snapshot.own_threads_cpu,
      "fault", snapshot.fault, "host_waits_ns", by_label(kHostWaitLabels, totals.host.waits), "host_memory",
      snapshot.host_memory, "open_step", snapshot.open_step, "collectives_started",
      snapshot.collectives_started, "loader_workers", totals.loader_workers, "loader_has_workers",
      totals.loader_has_workers, "pci_bus_id", totals.gpu.pci_bus_id, "in_flight", snapshot.in_flight);
}

std::string to_json(const Notice& notice) {
  const auto* incident = std::get_if<Incident>(&notice);
  return incident != nullptr ? json_object("incident", *incident)
                             : json_object("warning", std::get<Warning>(notice).text);
}

std::string to_json(const OpRows& rows, size_t piece) {
  const size_t to_follow = rows.pieces.size() - 1 - piece;
  return piece == 0 ? json_object("ops", to_follow, "step", RawJson{rows.step})
                    : json_object("ops", to_follow);
}

std::string to_json(const Trace& trace, size_t chunk) {
  // A step becomes an exemplar once all its spans have been exported.
  const bool last = chunk + 1 == trace.chunks.size();
  const uint64_t span = __builtin_bswap64(trace.span);
  std::string span_id;
  append_hex(span_id, {reinterpret_cast<const char*>(&span), sizeof span});
  return json_object("trace_id", trace.id, "span_id", span_id, "number", trace.number, "name", trace.name,
                     "has_parent", trace.has_parent, "recorded", trace.recorded, "first", chunk == 0, "spans",
                     trace.chunks[chunk].count, "exemplar", last ? trace.exemplar : std::nullopt);
}

}  // namespace otelprof
