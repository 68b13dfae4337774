// The figures of the metrics. They are counted before any trace is chosen or folded.
#pragma once

#include <array>
#include <deque>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "totals/costliest.h"
#include "totals/device_totals.h"
#include "totals/run_time.h"

namespace otelprof {

// Upper bounds from 100 µs to 10 min. No bucket is over 20 % wide.
const std::vector<Nanos>& duration_buckets();

// Step times for percentiles: exact while there are few, and then rounded to within 0.75 %.
class Distribution {
 public:
  void add(Nanos time);
  // How many steps took each time.
  [[nodiscard]] const std::map<Nanos, uint64_t>& counts() const { return counts_; }

 private:
  std::map<Nanos, uint64_t> counts_;
  bool is_rounded_ = false;
};

// The series of one step name's ops or kernels.
struct LabelledTotals {
  SortedMap<OpTotal> series;
  // What each has cost so far, with or without a label.
  SortedMap<Nanos> costs;
};

std::map<std::string_view, uint64_t> no_slow_steps();

struct Histogram {
  void add(Nanos time);

  // One more than there are bounds; not cumulative.
  std::vector<uint64_t> buckets = std::vector<uint64_t>(duration_buckets().size() + 1);
  Nanos sum = 0;
};

// Of the steps that generate. `times` is for the summary's percentiles.
struct TokenTimes {
  Histogram histogram;
  Distribution times;
};

struct StepTotals {
  void add_slow(const Step& step);

  Histogram histogram;
  std::optional<TokenTimes> first_token;
  std::optional<TokenTimes> per_output_token;
  // Includes start-up and failed steps, which the histogram leaves out.
  uint64_t steps = 0;
  PhaseTimes phases{};
  // The part of `phases` that was the first step's.
  PhaseTimes start_up{};
  // See `DeviceTiming`. Without start-up, and without steps that paused.
  PhaseTimes device_phases{};
  // By cause. Each has an entry, so that its series starts at 0.
  std::map<std::string_view, uint64_t> slow = no_slow_steps();
  // The time of those beyond the usual.
  std::map<std::string_view, Nanos> lost;
  // In steps in which the GPU's allocator had to try again.
  Nanos in_allocator = 0;
  // Steps that prepared for a backward pass before the job had run any, and had none.
  uint64_t with_graphs = 0;
  std::array<uint64_t, kLevelLabels.size()> sampled{};
  LabelledTotals ops;
  LabelledTotals kernels;
  // Sampled time of the step's own thread.
  SortedMap<Nanos> functions;
  // By `StepCounter::key`.
  std::map<std::string_view, uint64_t> counters;
  // Of the latest deep step.
  std::optional<MemorySummary> memory;
  // The highest of the deep steps that did not fail.
  std::vector<Peak> peaks;
  // By device, the least that was held as a step began, after start-up.
  std::map<std::string, uint64_t> least_held;
  Distribution times;
  // The longest measured step, and the number of the first.
  Nanos longest = 0;
  std::optional<int64_t> first_number;
  // Otherwise its series are summed under `other`.
  bool has_label = false;
};

// A slow, failed or stalled step.
struct Incident {
  Keep kind = Keep::Slow;
  std::string step_name;
  int64_t number = 0;
  Nanos unix_end = 0;
  Nanos duration = 0;
  Nanos usual = 0;
  Nanos collective = 0;
  std::string_view cause;
  std::string explanation;
  // See `Excess`.
  std::string_view detail;
  std::string blamed;
  // The line that was slow, that raised, or at which it is stuck.
  Site site;
  std::string error_type;
  // See `ThreadStack`.
  std::string handling;
  // It stalled or failed inside a collective.
  bool waits_for_ranks = false;
  bool out_of_batches = false;
  // The step stalled after its thread had left the loop that trains.
  bool after_loop = false;
  std::vector<StuckWorker> workers;
  // Its bytes are 0 unless the step ran out of memory.
  OutOfMemory memory;
  // The next six members describe the same step. `held_before` is what that device held as the step began.
  uint64_t held_before = 0;
  Footprint footprint;
  std::string input_shape;
  std::string_view phase;
  CallsInARow calls;
  Site library_site;
  // Its own, if it was deep.
  std::vector<Peak> peaks;
  // Zero if the step was not exported.
  TraceId trace;
  bool has_parent = false;
};

struct Totals {
  static constexpr size_t kMaxStepNames = 32;
  // These keep a process under 1,800 series. The costliest get the labels, and the rest are summed under
  // `other`.
  static constexpr size_t kMaxStepLabels = 7;
  static constexpr size_t kMaxOpLabels = 128;
  static constexpr size_t kMaxKernelLabels = 64;
  static constexpr size_t kMaxIncidents = 100;

  // Gives the step's `step_name` label.
  std::string add(const Step& step, Nanos unix_offset);
  // Adds only to the series that need recorded ops.
  void add_sample(const Step& step);
  void add(const Incident& incident);
  // Counts the earlier request that a step's parent tells of, if there is one.
  void add_request(const SpanContext& parent);
  // Empties the tables of ops, kernels, functions and peaks, except for this many of the step names that
  // took longest. False if there are no more names than that.
  bool keep_details_of(size_t names);

  SortedMap<StepTotals> steps;
  std::deque<Incident> incidents;
  DeviceTotals gpu;
  RunTime run;
  // The lengths of the application's server spans that had steps.
  Distribution requests;
  // The most batches that start-up was seen to fetch with no call of a model between them.
  int start_up_fetches = 0;
  // In steps, without start-up.
  HostUse host;
  // The most that a `DataLoader` has started for training.
  std::optional<int> loader_workers;
  std::optional<bool> loader_has_workers;
  // By unit, the work of the steps after start-up.
  SortedMap<double> timed_work;
  size_t label_room = 1;
  size_t op_labels = 0;
  size_t kernel_labels = 0;
  int64_t last_number = 0;
  Nanos last_unix_end = 0;
  uint64_t compilations = 0;
  uint64_t stalls = 0;
  // What otelprof has cost the job's threads, and the part of that in start-up.
  Nanos overhead = 0;
  Nanos start_up_overhead = 0;
};

}  // namespace otelprof
