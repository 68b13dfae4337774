// From events to totals and encoded traces. One thread at a time uses a converter.
#pragma once

#include <optional>
#include <random>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "assemble/assembler.h"
#include "base/bounded_queue.h"
#include "diagnose/detector.h"
#include "model/step_ranges.h"
#include "schedule/cost_model.h"
#include "schedule/planner.h"
#include "session/early_steps.h"
#include "session/op_rows.h"
#include "totals/run_lines.h"
#include "totals/totals.h"
#include "trace/fields.h"
#include "trace/span_budget.h"

namespace otelprof {

struct ConvertOptions {
  // False when nothing would take them.
  bool traces = true;
  size_t max_spans = 2000;
  double slow_factor = 2;
  size_t queue_bytes = size_t{8} << 20U;
  // Multiplies the limits on op and kernel labels.
  size_t label_room = 1;
  Capacity capacity;
  Limits limits;
  SpanContext launcher;
  StepRanges step_ranges;
};

// A step in the histogram, to be linked to its trace once that has been exported.
struct Exemplar {
  std::string step_name;
  Nanos duration = 0;
  Nanos unix_time = 0;
  bool slow = false;
  std::optional<Nanos> first_token;
  std::optional<Nanos> per_output_token;
};

struct Trace {
  TraceId id;
  // The step's own span.
  uint64_t span = 0;
  std::string name;
  int64_t number = 0;
  bool has_parent = false;
  // It is from a recorded profile, which gives all its steps at once.
  bool recorded = false;
  std::vector<Chunk> chunks;
  std::optional<Exemplar> exemplar;
};

// A line for the log.
struct Warning {
  std::string text;
};

using Notice = std::variant<Incident, Warning>;

// What a recorded profile adds to the totals. A live job has counted its own steps already.
enum class Counting : uint8_t { Everything, SamplesOnly, Nothing };

class Converter {
 public:
  Converter(const ConvertOptions& options, Planner& planner, CostModel costs);

  [[nodiscard]] const ConvertOptions& options() const { return options_; }
  Assembler& assembler() { return assembler_; }
  void set_unix_offset(Nanos offset) { unix_offset_ = offset; }
  [[nodiscard]] Nanos unix_offset() const { return unix_offset_; }

  // Adds what the host says of a live step, as the step is passed on.
  std::function<void(Step&)> add_host_evidence = [](Step&) {};
  // The history's rows that have not been published, a line of JSON each.
  struct Rows {
    std::string text;
    uint64_t count = 0;
  };
  Rows take_rows() { return std::exchange(rows_, {}); }

  void take_replayed(Step& step, Counting counting);
  // Exports what there is so far of a step that is stuck.
  void report_stall(const Step& step, Nanos now, const Site& site, const std::string& stacks,
                    const std::vector<WorkerStack>& workers);
  // A warning waits until there is something to export, unless it is of an internal fault.
  void notify(Notice notice, bool is_fault = false);

  // There is something to export. Loading a model is not enough.
  [[nodiscard]] bool has_results() const { return has_results_; }
  // The job is at work on its first step, and must leave a run even if it is killed before that ends.
  void expect_results() { has_results_ = true; }
  BoundedQueue<Trace>& traces() { return traces_; }
  BoundedQueue<OpRows>& op_rows() { return op_rows_; }
  BoundedQueue<Notice>& notices() { return notices_; }
  Totals& totals() { return totals_; }
  RunLines& run_lines() { return run_lines_; }
  Losses& losses() { return losses_; }
  [[nodiscard]] const SlowStepDetector& detector() const { return detector_; }
  [[nodiscard]] const CostModel& costs() const { return costs_; }

 private:
  // Allows a burst of incidents and then one now and again.
  class RateLimit {
   public:
    bool allow(Nanos now);

   private:
    Nanos used_until_ = std::numeric_limits<Nanos>::min();
  };

  // How a step's source keeps time, and whether it gives all its steps at once.
  struct Timing {
    Nanos unix_offset = 0;
    bool recorded = false;
  };

  void on_finished(Step& step);
  void count_and_publish(Step& step, Nanos cost, const Timing& timing);
  void limit_steps_under_parent(Step& step);
  [[nodiscard]] Keep planned_keep(const Step& step) const;
  Keep choose(const Step& step, Keep incident);
  void publish(Step& step, Keep incident, const std::string* histogram_label, const Timing& timing);
  void report(const Step& step, Keep kind, Nanos unix_offset);
  void add_op_rows(const Step& step, const Timing& timing);
  void add_row(const std::string& row);
  TraceId export_trace(Step& step, Keep keep, std::optional<Exemplar> exemplar, const Timing& timing);
  std::vector<NodeIndex> choose_spans(Step& step, Keep keep, const Timing& timing);

  ConvertOptions options_;
  Planner& planner_;
  Losses losses_;
  Assembler assembler_;
  CostModel costs_;
  SlowStepDetector detector_;
  Totals totals_;
  RunLines run_lines_;
  SpanWriter writer_;
  SpanBudget span_budget_;
  std::array<RateLimit, kKeepLabels.size()> limits_;
  // Not a shared generator, which would change the job's random numbers.
  std::mt19937_64 random_;
  Nanos unix_offset_ = 0;
  bool has_results_ = false;
  BoundedQueue<Trace> traces_;
  BoundedQueue<Notice> notices_;
  BoundedQueue<OpRows> op_rows_;
  OpRowPacer op_row_pacer_;
  EarlySteps early_;
  Rows rows_;
  // By the id of their parent span, the found steps that were kept for it.
  std::unordered_map<uint64_t, int> steps_under_parent_;
};

}  // namespace otelprof
