#include "convert/converter.h"

#include <algorithm>
#include <utility>

#include "convert/tree.h"
#include "otlp/utf8.h"

namespace otelprof {
namespace {

constexpr size_t kMaxNotices = 256;
constexpr Nanos kNegligibleShare = 100;
// A profile gives all its steps at once, and already takes more memory than they do.
constexpr size_t kReplayedDiscount = 32;
constexpr Nanos kIncidentPeriod = 10 * kSecond;
constexpr Nanos kIncidentBurst = 20;

std::mt19937_64 seeded_generator() {
  std::random_device device;
  std::seed_seq seed{device(), device(), device(), device(), device(), device(), device(), device()};
  return std::mt19937_64(seed);
}

std::string explanation_of(const Step& step) {
  if (step.memory.exhaustion) {
    return describe(*step.memory.exhaustion);
  }
  if (step.failure) {
    return step.failure->type + ": " + step.failure->message.substr(0, step.failure->message.find('\n'));
  }
  if (step.stall) {
    return step.stall->explanation;
  }
  return step.verdict ? step.verdict->explanation : "";
}

}  // namespace

bool Converter::RateLimit::allow(Nanos now) {
  const Nanos next = std::max(paid_until_, now - (kIncidentBurst * kIncidentPeriod)) + kIncidentPeriod;
  if (next > now) {
    return false;
  }
  paid_until_ = next;
  return true;
}

Converter::Converter(const ConvertOptions& options, Planner& planner, double rehearsed_nanos_per_op)
    : options_(options),
      planner_(planner),
      assembler_(options.capacity, losses_, [this](Step& step) { on_finished(step); }),
      costs_(rehearsed_nanos_per_op),
      judge_(options.slow_factor),
      writer_(options.limits),
      random_(seeded_generator()),
      traces_(options.queue_bytes),
      notices_(kMaxNotices) {
  totals_.label_room = options.label_room;
}

void Converter::on_finished(Step& step) {
  costs_.learn(step);
  const Bill bill{.name = step.name.text,
                  .plan = step.begin.plan,
                  .first = step.begin.first,
                  .start = step.root().start,
                  .wall = step.work_time(),
                  .fixed_cost = costs_.fixed_cost(step),
                  .op_cost = costs_.op_cost(step)};
  planner_.settle(bill);
  totals_.overhead += bill.fixed_cost + bill.op_cost;
  count_and_publish(step, bill.op_cost);
}

void Converter::take_replayed(Step& step, Counting counting) {
  if (counting == Counting::Everything) {
    count_and_publish(step, 0);
    return;
  }
  if (counting == Counting::SamplesOnly) {
    totals_.add_sample(step);
  }
  publish(step, Keep::No, nullptr);
}

void Converter::count_and_publish(Step& step, Nanos cost) {
  step.verdict = judge_.judge(step, cost);
  totals_.compilations += step.compilations;
  const std::string& label = totals_.add(step, offset_of(step));
  if (step.failure || step.memory.exhaustion) {
    publish(step, Keep::Error, nullptr);
  } else {
    publish(step, step.verdict ? Keep::Slow : Keep::No, step.begin.first ? nullptr : &label);
  }
}

void Converter::report_stall(const Step& step, Nanos now, const std::string& site,
                             const std::string& stacks) {
  Step stuck = assembler_.copy_of_stuck(step, now);
  Stall& stall = stuck.stall ? *stuck.stall : stuck.stall.emplace();
  stall.stacks = valid_utf8(stacks);
  stall.explanation = "no activity for " + format_duration(now - step.last_activity);
  if (!stall.open_ranges.empty()) {
    stall.explanation += " in " + stall.open_ranges.back();
  }
  if (!site.empty()) {
    stall.explanation += " at " + valid_utf8(site);
  }
  ++totals_.stalls;
  publish(stuck, Keep::Stalled, nullptr);
}

Keep Converter::keep_anyway(const Step& step) const {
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
  const Keep anyway = keep_anyway(step);
  if (incident == Keep::No) {
    return anyway;
  }
  if (anyway != Keep::No || limits_[index(incident)].allow(step.root().end)) {
    return incident;
  }
  losses_.add("traces", "rate_limited");
  return Keep::No;
}

void Converter::publish(Step& step, Keep incident, const std::string* histogram_label) {
  const bool only_loaded = step.begin.first && step.begin.origin == Origin::Window && !step.ran_a_model();
  has_results_ = has_results_ || !only_loaded;
  const Keep keep = choose(step, incident);
  const Nanos unix_end = step.root().end + offset_of(step);
  if (keep == Keep::Slow && step.begin.plan.keep != Keep::AfterSlow) {
    planner_.follow_slow_step(step.name.text);
  }
  TraceId trace;
  if (keep != Keep::No) {
    std::optional<Exemplar> exemplar;
    if (histogram_label != nullptr) {
      exemplar = {*histogram_label, step.work_time(), unix_end, keep == Keep::Slow};
    }
    trace = export_trace(step, keep, std::move(exemplar));
  }
  if (incident != Keep::No) {
    const Incident report{.kind = incident,
                          .step_name = step.name.text,
                          .number = step.begin.number,
                          .unix_end = unix_end,
                          .duration = step.work_time(),
                          .usual = step.verdict ? step.verdict->usual : 0,
                          .collective = step.phases.times()[index(Phase::Collective)],
                          .cause = step.verdict ? step.verdict->cause : Cause::Unknown,
                          .explanation = explanation_of(step),
                          .trace = trace,
                          .has_parent = static_cast<bool>(step.begin.parent.trace)};
    totals_.add(report);
    notify(report);
  }
}

TraceId Converter::export_trace(Step& step, Keep keep, std::optional<Exemplar> exemplar) {
  const bool has_parent = static_cast<bool>(step.begin.parent.trace);
  const TraceContext context{
      .trace = has_parent ? step.begin.parent.trace : TraceId{random_() | 1U, random_()},
      .span_seed = random_(),
      .keep = keep,
      .unix_offset = offset_of(step),
      .launcher = options_.launcher};
  add_phase_spans(step);
  if (keep == Keep::Slow) {
    add_sighting_span(step);
  }
  // Whoever opens a step that was kept only for being slow should see the cause without scrolling.
  const bool for_its_cause = keep == Keep::Slow && keep_anyway(step) == Keep::No;
  const Nanos negligible = for_its_cause ? step.root().duration() / kNegligibleShare : 0;
  Trace trace{.id = context.trace,
              .name = step.name.text,
              .has_parent = has_parent,
              .recorded = step.replayed,
              .chunks = encode_spans(step, fold(step, options_.max_spans, negligible), context, writer_),
              .exemplar = std::move(exemplar)};
  size_t bytes = sizeof trace;
  for (const Chunk& chunk : trace.chunks) {
    bytes += chunk.spans.size();
  }
  for (const Trace& evicted :
       traces_.push(std::move(trace), step.replayed ? bytes / kReplayedDiscount : bytes)) {
    for (const Chunk& chunk : evicted.chunks) {
      losses_.add("spans", "queue_full", chunk.count);
    }
  }
  return context.trace;
}

void Converter::notify(Notice notice) {
  has_results_ = has_results_ || !std::holds_alternative<Remark>(notice);
  losses_.add("notices", "queue_full", notices_.push(std::move(notice), 1).size());
}

}  // namespace otelprof
