#pragma once

#include <array>
#include <deque>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "convert/names.h"
#include "convert/step.h"
#include "convert/units.h"

namespace otelprof {

// The phases that can be the cause of a slow step.
inline constexpr std::array kWaits{Phase::Data, Phase::Gc, Phase::Compile, Phase::Collective};

// The time that each op, or each kernel, takes in a usual step.
class UsualTimes {
 public:
  void learn(const std::unordered_map<const Name*, OpTotal>& totals, Nanos OpTotal::* measure);
  void clear() { times_.clear(); }
  // Empty until a usual step has been recorded.
  [[nodiscard]] std::optional<Nanos> of(std::string_view name) const;

 private:
  StringMap<double> times_;
};

struct Finding {
  Cause cause = Cause::Unknown;
  Nanos excess = 0;
  std::string text;
  std::string stack;
};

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
  [[nodiscard]] Nanos usual_device_lag() const;
  [[nodiscard]] const UsualTimes& ops() const { return ops_; }
  [[nodiscard]] const UsualTimes& kernels() const { return kernels_; }
  // The last step's slow kernel, as far as its device ran on beyond that step's end.
  [[nodiscard]] const Finding& overhang() const { return overhang_; }
  [[nodiscard]] Nanos slow_after(double factor) const;
  [[nodiscard]] bool finds_slow(const Step& step, Nanos cost, double factor) const;
  [[nodiscard]] bool usually_pauses() const;

 private:
  struct Sample {
    Nanos time;
    PhaseTimes phases;
    Nanos device_lag;
    bool paused;
  };

  [[nodiscard]] Nanos least_slow(double factor) const;
  [[nodiscard]] Nanos in_phase(Phase phase, size_t percent) const;

  std::deque<Sample> recent_;
  // Their times, kept in order because each step needs two percentiles.
  std::vector<Nanos> sorted_times_;
  Nanos median_ = 0;
  Nanos ninetieth_ = 0;
  size_t slow_in_a_row_ = 0;
  UsualTimes ops_;
  UsualTimes kernels_;
  Finding overhang_;
};

Finding find_in_kernels(const Step& step, const Baseline& baseline);

// Says why a step took longer than the baseline's steps do.
Verdict explain(const Step& step, const Baseline& baseline);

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
