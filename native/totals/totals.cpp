#include "totals/totals.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "diagnose/causes.h"
#include "totals/counters.h"

namespace otelprof {
namespace {

void add_times(PhaseTimes& sum, const PhaseTimes& times) {
  std::ranges::transform(sum, times, sum.begin(), std::plus());
}

// A Prometheus counter must keep its label, so the costliest new names get the labels that are left.
void add_labelled(const OpTotals& step, LabelledTotals& totals, size_t& labels, size_t limit) {
  std::vector<std::pair<const Name*, OpTotal>> unlabelled;
  for (const auto& [name, total] : step) {
    if (const auto known = totals.find(name->text); known != totals.end()) {
      known->second += total;
    } else {
      unlabelled.emplace_back(name, total);
    }
  }
  std::ranges::sort(unlabelled, std::greater(),
                    [](const auto& op) { return op.second.self + op.second.device; });
  for (const auto& [name, total] : unlabelled) {
    const bool room = labels < limit;
    labels += room ? 1 : 0;
    totals[room ? name->text : "other"] += total;
  }
}

void count(const Step& step, StepTotals& totals, bool sampled) {
  for (const StepCounter* counter : counters::kAll) {
    if (const std::optional<uint64_t> amount =
            counter->sampled == sampled ? counter->count(step) : std::nullopt) {
      totals.counters[counter->key] += *amount;
    }
  }
}

}  // namespace

std::map<std::string_view, uint64_t> no_slow_steps() {
  std::map<std::string_view, uint64_t> counts;
  for (const Cause* cause : causes::kAll) {
    counts[cause->label] = 0;
  }
  return counts;
}

const std::vector<Nanos>& duration_buckets() {
  static const auto& bounds = *[] {
    constexpr std::array kTenths{10, 12, 14, 16, 19, 22, 26, 30, 35, 42, 50, 60, 70, 84};
    auto* bounds = new std::vector<Nanos>;
    for (Nanos tenth = 10 * kMicrosecond; tenth <= 10 * kSecond; tenth *= 10) {
      for (const int tenths : kTenths) {
        if (tenths * tenth <= 600 * kSecond) {
          bounds->push_back(tenths * tenth);
        }
      }
    }
    return bounds;
  }();
  return bounds;
}

void Timeline::add(int64_t number, Nanos time) {
  if (points_.size() == kMaxPoints && points_.back().steps == steps_per_point_) {
    for (size_t point = 0; point < kMaxPoints / 2; ++point) {
      const Point first = points_[2 * point];
      const Point second = points_[(2 * point) + 1];
      points_[point] = {first.first_number, first.steps + second.steps,
                        std::max(first.longest, second.longest)};
    }
    points_.resize(kMaxPoints / 2);
    steps_per_point_ *= 2;
  }
  if (points_.empty() || points_.back().steps == steps_per_point_) {
    points_.push_back({.first_number = number});
  }
  ++points_.back().steps;
  points_.back().longest = std::max(points_.back().longest, time);
}

const std::string& Totals::add(const Step& step, Nanos unix_offset) {
  auto& [label, totals] = entry_for(steps, step.name.text, kMaxStepLabels);
  ++totals.steps;
  add_times(totals.phases, step.phases.times());
  if (step.begin.first) {
    add_times(totals.start_up, step.phases.times());
  } else if (!step.outcome.failure) {
    const std::vector<Nanos>& bounds = duration_buckets();
    ++totals
          .buckets[static_cast<size_t>(std::ranges::lower_bound(bounds, step.work_time()) - bounds.begin())];
    totals.histogram_sum += step.work_time();
    totals.timeline.add(step.begin.number, step.work_time());
  }
  if (step.outcome.slow) {
    ++totals.slow[step.outcome.slow->cause];
  }
  count(step, totals, false);
  add_sample(step);
  gpu.add_memory(step);
  if (step.is_deep() && !step.outcome.failure && step.memory.was_measured()) {
    totals.memory = static_cast<const MemorySummary&>(step.memory);
  }
  last_number = step.begin.number;
  last_unix_end = step.root().end + unix_offset;
  return label;
}

void Totals::add_sample(const Step& step) {
  StepTotals& totals = entry_for(steps, step.name.text, kMaxStepLabels).second;
  count(step, totals, true);
  if (!step.fully_recorded()) {
    return;
  }
  ++totals.sampled[index(step.begin.plan.level)];
  add_labelled(step.ops, totals.ops, op_labels, label_room * kMaxOpLabels);
  add_labelled(step.gpu.kernels, totals.kernels, kernel_labels, label_room * kMaxKernelLabels);
  if (step.gpu.capture == Capture::Whole) {
    gpu.add(step);
  }
}

void Totals::add(const Incident& incident) {
  if (incidents.size() == kMaxIncidents) {
    incidents.pop_front();
  }
  incidents.push_back(incident);
}

}  // namespace otelprof
