#include "totals/totals.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <tuple>
#include <utility>

#include "diagnose/causes.h"
#include "model/stacks.h"
#include "totals/counters.h"

namespace otelprof {
namespace {

constexpr size_t kMaxExactTimes = 512;
constexpr size_t kMaxCosts = 1024;
constexpr size_t kMaxFunctions = 20;
// A series that loses its label ends, so labels change hands only for a clear gain.
constexpr Nanos kGainToRelabel = 2;

Nanos rounded(Nanos time) {
  static const double kLogRatio = std::log(1.015);
  return std::llround(
      std::exp(kLogRatio * std::round(std::log(static_cast<double>(std::max<Nanos>(time, 1))) / kLogRatio)));
}

// Gives the labels of ops, or of kernels, to those that have cost most under any step name.
struct Labels {
  SortedMap<StepTotals>& steps;
  LabelledTotals StepTotals::* table;
  size_t& taken;
  size_t limit;

  void add(const OpTotals& step, StepTotals& totals) const {
    auto& [series, costs] = totals.*table;
    std::vector<std::tuple<Nanos, const Name*, OpTotal>> unlabelled;
    for (const auto& [name, total] : step) {
      const Nanos cost = costs[name->text] += cost_of(total);
      if (const auto known = series.find(name->text); known != series.end()) {
        known->second += total;
      } else {
        unlabelled.emplace_back(cost, name, total);
      }
    }
    std::ranges::sort(unlabelled, std::greater(), [](const auto& op) { return std::get<Nanos>(op); });
    for (bool has_room = totals.has_label; const auto& [cost, name, total] : unlabelled) {
      has_room = has_room && make_room(cost);
      series[has_room ? name->text : "other"] += total;
    }
    keep_costliest(costs, kMaxCosts, std::identity());
  }

  [[nodiscard]] bool make_room(Nanos cost) const {
    if (taken < limit) {
      ++taken;
      return true;
    }
    std::tuple<Nanos, LabelledTotals*, std::string_view> cheapest{cost / kGainToRelabel, nullptr, ""};
    for (auto& [step_name, totals] : steps) {
      for (const auto& [name, total] : (totals.*table).series) {
        if (const Nanos own = (totals.*table).costs[name];
            own < std::get<Nanos>(cheapest) && name != "other") {
          cheapest = {own, &(totals.*table), name};
        }
      }
    }
    const auto [least, owner, name] = cheapest;
    if (owner != nullptr) {
      const OpTotal total = owner->series.extract(owner->series.find(name)).mapped();
      owner->series["other"] += total;
    }
    return owner != nullptr;
  }
};

void label_if_costly(SortedMap<StepTotals>& steps, StepTotals& candidate) {
  std::vector<StepTotals*> labelled;
  for (auto& [name, totals] : steps) {
    if (totals.has_label) {
      labelled.push_back(&totals);
    }
  }
  candidate.has_label = labelled.size() < Totals::kMaxStepLabels;
  if (!candidate.has_label) {
    StepTotals* cheapest =
        std::ranges::min(labelled, {}, [](const StepTotals* each) { return each->histogram.sum; });
    // Names whose steps are short differ by chance at first.
    if (candidate.histogram.sum > (kGainToRelabel * cheapest->histogram.sum) + kSecond) {
      std::swap(candidate.has_label, cheapest->has_label);
    }
  }
}

void add_token_time(std::optional<TokenTimes>& totals, std::optional<Nanos> time) {
  if (time) {
    TokenTimes& own = totals ? *totals : totals.emplace();
    own.histogram.add(*time);
    own.times.add(*time);
  }
}

void note_loader(const Step& step, Totals& totals) {
  if (const std::optional<int> workers = step.evidence.epoch_workers) {
    totals.loader_workers = std::max(totals.loader_workers.value_or(0), *workers);
  }
  if (!step.gpu.profile) {
    return;
  }
  for (const Node& node : step.tree.nodes) {
    // torch names the range of a fetch after the iterator's class.
    if (node.name != nullptr && node.name->text.starts_with("enumerate(DataLoader)#")) {
      totals.loader_has_workers =
          totals.loader_has_workers.value_or(false) || node.name->text.find("#_Multi") != std::string::npos;
    }
  }
}

void add_peaks(const Step& step, StepTotals& totals) {
  if (!step.outcome.failure) {
    keep_highest(totals.peaks, step.memory.peaks);
  }
  for (const auto& [device, count] : step.memory.counted) {
    if (const DeviceMemory& reading = count.first; !step.begin.first) {
      uint64_t& least = totals.least_held.try_emplace(device_name(reading.device), UINT64_MAX).first->second;
      least = std::min(least, reading.allocated);
    }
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

void Histogram::add(Nanos time) {
  const std::vector<Nanos>& bounds = duration_buckets();
  ++buckets[static_cast<size_t>(std::ranges::lower_bound(bounds, time) - bounds.begin())];
  sum += time;
}

void Distribution::add(Nanos time) {
  if (!is_rounded_ && counts_.size() == kMaxExactTimes) {
    is_rounded_ = true;
    for (const auto& [exact, count] : std::exchange(counts_, {})) {
      counts_[rounded(exact)] += count;
    }
  }
  ++counts_[is_rounded_ ? rounded(time) : time];
}

void StepTotals::add_slow(const Step& step) {
  if (const std::optional<SlowStep>& why = step.outcome.slow) {
    ++slow[why->cause];
    lost[why->cause] += step.work_time() - why->usual;
  }
}

std::string Totals::add(const Step& step, Nanos unix_offset) {
  auto& [label, totals] = entry_for(steps, step.name.text, kMaxStepNames);
  totals.steps += step.begin.remainder ? 0 : 1;
  run.add(step);
  add_times(totals.phases, step.phases.times());
  if (step.begin.first) {
    add_times(totals.start_up, step.phases.times());
  } else if (step.is_measured()) {
    totals.histogram.add(step.work_time());
    add_token_time(totals.first_token, step.inference.time_to_first_token);
    add_token_time(totals.per_output_token, step.inference.time_per_output_token());
    totals.times.add(step.work_time());
    totals.in_allocator += step.gpu.allocator_retries != 0 ? step.gpu.in_allocator : 0;
    if (step.paused_time() == 0) {
      add_times(totals.device_phases, step.gpu.timing.phases);
    }
    std::ranges::transform(host.waits, step.evidence.host.waits, host.waits.begin(), std::plus());
    for (const StackSample& sample : step.evidence.samples) {
      if (sample.thread.empty()) {
        totals.functions[sample.site.shown_function()] += sample.time;
      }
    }
    keep_costliest(totals.functions, totals.has_label ? kMaxFunctions : 0, std::identity());
    for (const auto& [unit, amount] : step.work) {
      timed_work[unit] += amount;
    }
    totals.longest = std::max(totals.longest, step.work_time());
    totals.first_number = totals.first_number.value_or(step.begin.number);
  }
  totals.add_slow(step);
  totals.with_graphs += step.phases.saw_backward() || step.counts.graphs == 0 ? 0 : 1;
  count(step, totals, false);
  add_sample(step);
  gpu.add_memory(step);
  add_peaks(step, totals);
  if (step.is_deep() && !step.outcome.failure && step.memory.was_measured()) {
    totals.memory = static_cast<const MemorySummary&>(step.memory);
  } else if (totals.memory && step.memory.footprint) {
    // An optimizer has stepped for the first time, and now has state.
    totals.memory->footprint = step.memory.footprint;
  }
  note_loader(step, *this);
  last_number = step.begin.number;
  last_unix_end = step.span().end + unix_offset;
  return totals.has_label ? label : "other";
}

void Totals::add_sample(const Step& step) {
  auto& [label, totals] = entry_for(steps, step.name.text, kMaxStepNames);
  if (!totals.has_label && label != "other") {
    label_if_costly(steps, totals);
  }
  count(step, totals, true);
  if (!step.fully_recorded()) {
    return;
  }
  ++totals.sampled[index(step.begin.plan.level)];
  Labels{steps, &StepTotals::ops, op_labels, label_room * kMaxOpLabels}.add(step.ops, totals);
  Labels{steps, &StepTotals::kernels, kernel_labels, label_room * kMaxKernelLabels}.add(step.gpu.kernels,
                                                                                        totals);
  if (step.gpu.capture == Capture::Whole) {
    gpu.add(step);
  }
}

bool Totals::keep_details_of(size_t names) {
  if (steps.size() <= names) {
    return false;
  }
  std::vector<StepTotals*> all;
  all.reserve(steps.size());
  for (auto& [name, each] : steps) {
    all.push_back(&each);
  }
  std::ranges::sort(all, std::greater(), [](const StepTotals* each) { return each->histogram.sum; });
  for (; all.size() > names; all.pop_back()) {
    StepTotals& each = *all.back();
    each.ops = each.kernels = {};
    each.functions.clear();
    each.peaks.clear();
  }
  return true;
}

void Totals::add_request(const SpanContext& parent) {
  if (parent.ended_unix_end > parent.ended_unix_start) {
    requests.add(parent.ended_unix_end - parent.ended_unix_start);
  }
}

void Totals::add(const Incident& incident) {
  if (incidents.size() == kMaxIncidents) {
    // The older half loses its least important, so the worst outlive any number of lesser ones.
    incidents.erase(std::ranges::min_element(
        incidents.begin(), incidents.begin() + (kMaxIncidents / 2), {}, [](const Incident& each) {
          return each.kind == Keep::Slow ? each.duration - each.usual : INT64_MAX;
        }));
  }
  incidents.push_back(incident);
}

}  // namespace otelprof
