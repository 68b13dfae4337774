#pragma once

#include <deque>
#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "convert/names.h"
#include "convert/step.h"

namespace otelprof {

// The recent steps of one name.
class Baseline {
 public:
  static constexpr size_t kMinSteps = 8;
  static constexpr size_t kMaxSteps = 128;

  // `cost` is what recording added to the step.
  void add(const Step& step, Nanos cost, bool slow);

  [[nodiscard]] bool ready() const { return recent_.size() >= kMinSteps; }
  [[nodiscard]] Nanos usual() const { return median_; }
  [[nodiscard]] Nanos usual(Phase phase) const;
  // Empty until ops have been recorded on a usual step.
  [[nodiscard]] std::optional<Nanos> usual_self_time(std::string_view op) const;
  [[nodiscard]] Nanos slow_after(double factor) const;
  [[nodiscard]] bool usually_pauses() const;

 private:
  struct Sample {
    Nanos time;
    PhaseTimes phases;
    bool paused;
  };

  void learn_ops(const Step& step);

  std::deque<Sample> recent_;
  Nanos median_ = 0;
  Nanos ninetieth_ = 0;
  size_t slow_in_a_row_ = 0;
  StringMap<double> op_self_times_;
};

// Says why a step took longer than the baseline's steps do.
Verdict explain(const Step& step, const Baseline& baseline);

// `412 ms`, `3.2 s`
std::string format_duration(Nanos time);

// Says whether a step was slow. It reads no clock: all that it knows is in the steps.
class Judge {
 public:
  explicit Judge(double slow_factor) : slow_factor_(slow_factor) {}

  // Also learns from the step. `cost` is what recording added to it.
  std::optional<Verdict> judge(const Step& step, Nanos cost);

  // How long a step may run before it looks like turning out slow.
  [[nodiscard]] std::optional<Nanos> overdue_after(std::string_view name) const;

 private:
  double slow_factor_;
  std::map<std::string, Baseline, std::less<>> baselines_;
};

}  // namespace otelprof
