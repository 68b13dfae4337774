#include "session/converter.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "diagnose/causes.h"
#include "model/stacks.h"
#include "session/rows.h"
#include "trace/shape.h"

namespace otelprof {
namespace {

Site with_valid_text(const Site& site) {
  return {valid_utf8(site.file), site.line, valid_utf8(site.function)};
}

// One for each line at which workers are. The trace has all their stacks in full.
std::vector<StuckWorker> stuck_workers(const std::vector<WorkerStack>& workers) {
  constexpr size_t kMaxLines = 3;
  constexpr size_t kMaxStoredFrames = 12;
  std::vector<StuckWorker> stuck;
  for (const WorkerStack& worker : workers) {
    const Site site = with_valid_text(site_of(worker.stack));
    if (stuck.size() < kMaxLines && std::ranges::find(stuck, site, &StuckWorker::site) == stuck.end()) {
      stuck.push_back({worker.is_running, worker.is_forked, site, {}});
      for (const PythonFrame& frame : worker.stack.frames | std::views::take(kMaxStoredFrames)) {
        stuck.back().frames.push_back(with_valid_text(site_of(frame)));
      }
    }
  }
  return stuck;
}

constexpr size_t kMaxNotices = 256;
constexpr size_t kMaxParents = 1024;
constexpr int kMaxStepsUnderParent = 1000;
constexpr size_t kMaxRowBytes = size_t{2} << 20U;
constexpr size_t kMaxOpRowBytes = size_t{16} << 20U;
constexpr Nanos kNegligibleShare = 100;
// A profile gives all its steps at once, so its traces count for less against the queue's limit. The profile
// itself takes more memory than they do.
constexpr size_t kReplayedDiscount = 32;
constexpr Nanos kIncidentPeriod = 10 * kSecond;
constexpr Nanos kIncidentBurst = 20;

std::mt19937_64 seeded_generator() {
  std::random_device device;
  std::seed_seq seed{device(), device(), device(), device(), device(), device(), device(), device()};
  return std::mt19937_64(seed);
}

void add_memory(const Step& step, Incident& incident) {
  const FailedAllocation failed = step.memory.failed_allocation.value_or(FailedAllocation{});
  const auto count = step.memory.counted.find(failed.state.device.index);
  incident.memory = failed.state;
  incident.held_before = count != step.memory.counted.end() ? count->second.first.allocated : 0;
  incident.footprint = step.memory.footprint.value_or(Footprint{});
  incident.input_shape = step.evidence.input.elements != 0 ? step.evidence.input.shape() : "";
  incident.phase = kPhaseLabels[index(std::min(failed.phase, Phase::Other))];
  incident.calls = failed.calls;
  incident.library_site = library_site_in_traceback(step.outcome.failure.value_or(Failure{}).stack);
  if (step.is_deep()) {
    incident.peaks = step.memory.peaks;
  }
}

std::string explanation_of(const Step& step) {
  if (step.memory.failed_allocation && step.ran_out_of_memory()) {
    return describe(*step.memory.failed_allocation);
  }
  if (step.outcome.failure) {
    return step.outcome.failure->type + ": " +
           step.outcome.failure->message.substr(0, step.outcome.failure->message.find('\n'));
  }
  if (step.outcome.stall) {
    return step.outcome.stall->explanation;
  }
  return step.outcome.slow ? step.outcome.slow->explanation : "";
}

}  // namespace

bool Converter::RateLimit::allow(Nanos now) {
  const Nanos next = std::max(used_until_, now - (kIncidentBurst * kIncidentPeriod)) + kIncidentPeriod;
  if (next > now) {
    return false;
  }
  used_until_ = next;
  return true;
}

Converter::Converter(const ConvertOptions& options, Planner& planner, CostModel costs)
    : options_(options),
      planner_(planner),
      assembler_(options.capacity, losses_, [this](Step& step) { on_finished(step); }),
      costs_(costs),
      detector_(options.slow_factor),
      writer_(options.limits),
      span_budget_(options.max_spans),
      random_(seeded_generator()),
      traces_(options.queue_bytes),
      notices_(kMaxNotices),
      op_rows_(kMaxOpRowBytes) {
  totals_.label_room = options.label_room;
}

void Converter::add_row(const std::string& row) {
  if (rows_.text.size() >= kMaxRowBytes) {
    losses_.add("history_rows", "queue_full");
    return;
  }
  rows_.text.append(row).append("\n");
  ++rows_.count;
}

void Converter::add_op_rows(const Step& step, const Timing& timing) {
  if (!timing.recorded && !(step.fully_recorded() && (step.is_deep() || op_row_pacer_.takes(step)))) {
    return;
  }
  const std::vector<std::string>& own_phases = assembler_.own_phases();
  OpRows rows = op_rows_of(step, row_of(step, timing.unix_offset, own_phases), phase_labels(own_phases));
  size_t bytes = rows.step.size();
  for (const std::string& piece : rows.pieces) {
    bytes += piece.size();
  }
  losses_.add("recorded_steps", "queue_full",
              op_rows_.push(std::move(rows), timing.recorded ? bytes / kReplayedDiscount : bytes).size());
}

void Converter::on_finished(Step& step) {
  add_host_evidence(step);
  const StepCost cost{.name = step.name.text,
                      .plan = step.begin.plan,
                      .origin = step.begin.origin,
                      .first = step.begin.first,
                      .start = step.root().start,
                      .wall = step.work_time(),
                      .fixed_cost = costs_.fixed_cost(step),
                      .op_cost = costs_.op_cost(step),
                      .number = step.begin.number,
                      .shape = StepShape::of(step),
                      .is_deep = step.is_deep() && step.fully_recorded()};
  planner_.add_step(cost);
  // The measured part has been counted as it came, since not every step ends.
  totals_.overhead +=
      cost.fixed_cost + cost.op_cost - step.counts.own_time.fixed - step.counts.own_time.of_ops;
  totals_.start_up_overhead += step.begin.first ? cost.fixed_cost + cost.op_cost : 0;
  run_lines_.add(step, unix_offset_);
  totals_.add_request(step.begin.parent);
  limit_steps_under_parent(step);
  count_and_publish(step, cost.op_cost, {unix_offset_});
}

// A batch job may call its model a million times under one span. Its later steps are kept as if they had
// none.
void Converter::limit_steps_under_parent(Step& step) {
  if (!step.begin.found || !step.begin.parent.sampled) {
    return;
  }
  if (steps_under_parent_.size() >= kMaxParents) {
    std::erase_if(steps_under_parent_, [](const auto& each) { return each.second <= kMaxStepsUnderParent; });
  }
  if (steps_under_parent_.size() >= kMaxParents) {
    steps_under_parent_.clear();
  }
  int& count = steps_under_parent_[step.begin.parent.span];
  count = std::min(count, kMaxStepsUnderParent) + 1;
  if (count > kMaxStepsUnderParent) {
    step.begin.parent = {};
    losses_.add("parents", "rate_limited");
  }
}

void Converter::take_replayed(Step& step, Counting counting) {
  const Timing timing{.recorded = true};
  if (step.begin.remainder) {
    if (counting != Counting::Nothing) {
      totals_.gpu.add(step);
      add_op_rows(step, timing);
    }
    publish(step, Keep::No, nullptr, timing);
    return;
  }
  if (counting == Counting::Everything) {
    count_and_publish(step, 0, timing);
    return;
  }
  if (counting == Counting::SamplesOnly) {
    totals_.add_sample(step);
    add_op_rows(step, timing);
  }
  publish(step, Keep::No, nullptr, timing);
}

void Converter::count_and_publish(Step& step, Nanos cost, const Timing& timing) {
  step.outcome.slow = detector_.check(step, cost);
  totals_.compilations += step.counts.compilations;
  step.shared_time = totals_.run.add_to_its_thread(step);
  const std::string label = totals_.add(step, timing.unix_offset);
  const std::string row = row_of(step, timing.unix_offset, assembler_.own_phases());
  add_row(row);
  add_op_rows(step, timing);
  if (step.memory.failed_allocation && !step.is_deep()) {
    step.memory.peaks = entry_for(totals_.steps, step.name.text, Totals::kMaxStepNames).second.peaks;
  }
  if (step.outcome.failure) {
    publish(step, Keep::Error, nullptr, timing);
  } else {
    publish(step, step.outcome.slow ? Keep::Slow : Keep::No, step.is_measured() ? &label : nullptr, timing);
  }
  early_.add(step, row, cost, detector_,
             entry_for(totals_.steps, step.name.text, Totals::kMaxStepNames).second,
             {.replace_row = [&](const std::string& replacement) { add_row(replacement); },
              .report_slow = [&](const Step& slow) { report(slow, Keep::Slow, timing.unix_offset); }});
}

void Converter::report_stall(const Step& step, Nanos now, const Site& site, const std::string& stacks,
                             const std::vector<WorkerStack>& workers) {
  Step stuck = assembler_.copy_of_stuck(step, now);
  Stall& stall = stuck.outcome.stall ? *stuck.outcome.stall : stuck.outcome.stall.emplace();
  stall.stacks = valid_utf8(stacks + format_stacks(workers));
  stall.explanation = "no activity for " + format_duration(now - step.progress.last_activity);
  if (!stall.open_ranges.empty()) {
    stall.explanation += " in " + stall.open_ranges.back();
  }
  if (!site.empty()) {
    stall.site = with_valid_text(site);
    stall.explanation += " at " + stall.site.shown();
  }
  stall.workers = stuck_workers(workers);
  if (!stall.workers.empty()) {
    stall.explanation += ", waiting for a worker at " + stall.workers.front().site.shown();
  }
  if (!step.progress.handling.empty()) {
    stall.explanation += ", while handling " + step.progress.handling;
  }
  ++totals_.stalls;
  publish(stuck, Keep::Stalled, nullptr, {unix_offset_});
}

Keep Converter::planned_keep(const Step& step) const {
  if (step.begin.plan.keep == Keep::Requested) {
    return Keep::Requested;
  }
  if (step.begin.parent.trace) {
    return Keep::Parent;
  }
  return planner_.options().keep_all ? Keep::All : step.begin.plan.keep;
}

Keep Converter::choose(const Step& step, Keep incident) {
  const SpanContext& parent = step.begin.parent;
  if (!options_.traces || (parent.trace && !parent.sampled)) {
    return Keep::No;
  }
  const Keep planned = planned_keep(step);
  // An allocation that failed and was caught is no incident, but its trace says what was held.
  const Keep reason = incident == Keep::No && step.memory.failed_allocation ? Keep::OutOfMemory : incident;
  if (reason == Keep::No) {
    return planned;
  }
  if (planned != Keep::No || limits_[index(reason)].allow(step.root().end)) {
    return reason;
  }
  losses_.add("traces", "rate_limited");
  return Keep::No;
}

void Converter::publish(Step& step, Keep incident, const std::string* histogram_label, const Timing& timing) {
  const bool only_loaded = step.begin.first && step.begin.origin == Origin::Window && !step.ran_a_model();
  has_results_ = has_results_ || !only_loaded;
  const Keep keep = choose(step, incident);
  const Nanos unix_end = step.span().end + timing.unix_offset;
  if (keep == Keep::Slow && step.begin.plan.keep != Keep::AfterSlow) {
    planner_.follow_slow_step(step.name.text);
  }
  if (keep != Keep::No) {
    std::optional<Exemplar> exemplar;
    if (histogram_label != nullptr) {
      exemplar = {*histogram_label,
                  step.work_time(),
                  unix_end,
                  keep == Keep::Slow,
                  step.inference.time_to_first_token,
                  step.inference.time_per_output_token()};
    }
    step.outcome.trace = export_trace(step, keep, std::move(exemplar), timing);
  }
  for (auto& [name, device] : totals_.gpu.devices) {
    device.waits.note_published(step.outcome.trace, timing.unix_offset);
  }
  if (incident != Keep::No) {
    report(step, incident, timing.unix_offset);
  }
}

void Converter::report(const Step& step, Keep kind, Nanos unix_offset) {
  const auto& [failure, stall, slow, trace] = step.outcome;
  const SlowStep why = slow.value_or(SlowStep{causes::kUnknown.label});
  Incident incident{
      .kind = kind,
      .step_name = step.name.text,
      .number = step.begin.number,
      .unix_end = step.span().end + unix_offset,
      .duration = step.work_time(),
      .usual = why.usual,
      .collective = step.time_in(Phase::Collective),
      .cause = why.cause,
      .explanation = explanation_of(step),
      .detail = why.detail,
      .blamed = why.blamed,
      .site = failure ? site_in_traceback(failure->stack) : stall.value_or(Stall{.site = why.site}).site,
      .error_type = failure ? failure->type : "",
      .handling = stall ? step.progress.handling : "",
      .waits_for_ranks = stall && std::ranges::any_of(stall->open_ranges, names_collective),
      .out_of_batches = stall && step.progress.out_of_batches,
      .after_loop = stall && step.progress.is_past_loop,
      .workers = stall ? stall->workers : std::vector<StuckWorker>(),
      .trace = trace,
      .has_parent = static_cast<bool>(step.begin.parent.trace)};
  if (step.ran_out_of_memory()) {
    add_memory(step, incident);
  }
  totals_.add(incident);
  notify(incident);
}

std::vector<NodeIndex> Converter::choose_spans(Step& step, Keep keep, const Timing& timing) {
  add_phase_spans(step);
  add_sampled_spans(step);
  // Whoever opens a step that was kept only for being slow should see the cause without scrolling.
  const bool for_its_cause = keep == Keep::Slow && planned_keep(step) == Keep::No;
  const Nanos negligible = for_its_cause ? step.root().duration() / kNegligibleShare : 0;
  const ScheduleOptions& schedule = planner_.options();
  const bool was_asked_for =
      schedule.level || schedule.keep_all || step.begin.plan.keep == Keep::Requested || timing.recorded;
  if (was_asked_for || options_.max_spans == 0) {
    return fold(step, options_.max_spans, negligible);
  }
  const size_t wanted = std::min(step.tree.nodes.size(), options_.max_spans);
  const size_t allowed = span_budget_.allowed(wanted, keep, step.root().end);
  std::vector<NodeIndex> kept = fold(step, allowed, negligible);
  span_budget_.spend(kept.size());
  if (allowed < wanted && kept.size() == allowed) {
    losses_.add("trace_details", "rate_limited");
  }
  return kept;
}

TraceId Converter::export_trace(Step& step, Keep keep, std::optional<Exemplar> exemplar,
                                const Timing& timing) {
  const bool has_parent = static_cast<bool>(step.begin.parent.trace);
  const TraceContext context{
      .trace = has_parent ? step.begin.parent.trace : TraceId{random_() | 1U, random_()},
      .span_seed = random_(),
      .keep = keep,
      .unix_offset = timing.unix_offset,
      .launcher = options_.launcher};
  Trace trace{.id = context.trace,
              .span = context.span_id(kRoot),
              .name = step.name.text,
              .number = step.begin.number,
              .has_parent = has_parent,
              .recorded = timing.recorded,
              .chunks = encode_spans(step, choose_spans(step, keep, timing), context, writer_),
              .exemplar = std::move(exemplar)};
  size_t bytes = sizeof trace;
  for (const Chunk& chunk : trace.chunks) {
    bytes += chunk.spans.size();
  }
  for (const Trace& evicted :
       traces_.push(std::move(trace), timing.recorded ? bytes / kReplayedDiscount : bytes)) {
    for (const Chunk& chunk : evicted.chunks) {
      losses_.add("spans", "queue_full", chunk.count);
    }
  }
  return context.trace;
}

void Converter::notify(Notice notice, bool is_fault) {
  has_results_ = has_results_ || std::holds_alternative<Incident>(notice) || is_fault;
  losses_.add("notices", "queue_full", notices_.push(std::move(notice), 1).size());
}

}  // namespace otelprof
