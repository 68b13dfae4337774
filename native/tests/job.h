// A made-up job on a made-up clock, which drives the real converter, planner and watchdog.
#pragma once

#include <algorithm>
#include <functional>
#include <string>
#include <vector>

#include "session/converter.h"
#include "session/watchdog.h"

namespace otelprof::testing {

constexpr Nanos operator""_ms(unsigned long long count) { return static_cast<Nanos>(count) * kMillisecond; }

class Job {
 public:
  static constexpr CostModel kCalibrated{.per_range = 500, .per_description = 1000};
  static constexpr const char* kLoader = "enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__";
  using Body = std::function<void()>;

  explicit Job(ScheduleOptions schedule = {}, const ConvertOptions& options = {})
      : planner(schedule),
        converter(options, planner, kCalibrated),
        watchdog(converter, planner,
                 {.set_level = [this](StepId, Level to) { level = to; },
                  .cut_window = [](StepId, bool) {},
                  .read_stacks = [this](uint64_t, bool) { return std::vector{stack_}; },
                  .is_inside_op = [this](ThreadId) { return inside_op_; },
                  .is_in_repeated_call = [this](ThreadId) { return is_in_repeated_call; }},
                 60 * kSecond) {
    emit(OptimizerBuilt{});
    begin_step();
  }

  template <class T>
  void emit(const T& event, std::string_view text = {}) {
    converter.assembler().on(Stamp{now, thread, text}, event);
  }

  // Time passes at this line, while the drain thread runs every 10 ms.
  void spend(Nanos time, const std::string& site = "train.py:1", bool inside_op = false) {
    const size_t colon = site.find(':');
    stack_.frames = library_frames;
    stack_.frames.push_back(
        {std::make_shared<PythonFunction>(PythonFunction{site.substr(0, colon), "main", true}),
         std::stoi(site.substr(colon + 1))});
    inside_op_ = inside_op;
    stack_.is_past_loop = is_past_loop;
    for (const Nanos end = now + time; now < end;) {
      now = std::min(end, next_check_);
      if (now == next_check_) {
        next_check_ += 10_ms;
        converter.assembler().advance(now);
        watchdog.check(now);
        take_notices();
      }
    }
  }

  uint64_t open(Kind kind, std::string_view name, bool async = false) {
    emit(RangeBegin{++token_, kind, async}, name);
    return token_;
  }
  void close(uint64_t token) { emit(RangeEnd{token, false}); }

  void range(Kind kind, std::string_view name, const Body& body) {
    const uint64_t token = open(kind, name);
    body();
    close(token);
  }
  void range(Kind kind, std::string_view name, Nanos time) {
    range(kind, name, [&] { spend(time); });
  }

  // As with the probe, an op is seen only if ops are being observed when it begins.
  void op(std::string_view name, Nanos time) {
    const uint64_t token = level != Level::Steps ? open(Kind::Op, name) : 0;
    spend(time, "model.py:7", true);
    if (token != 0) {
      emit(RangeEnd{token, true});
    }
  }

  // 70 ms, and `extra` in its forward pass.
  void step(const Body& extra = [] {}) {
    range(Kind::Annotation, kLoader, 2_ms);
    extra();
    op("aten::mm", 20_ms);
    range(Kind::Phase, "backward", [&] { op("MmBackward0", 40_ms); });
    range(Kind::Annotation, "Optimizer.step#SGD.step", [&] { op("aten::add_", 8_ms); });
    end_step();
  }

  void steps(int count, const Body& extra = [] {}) {
    while (count-- > 0) {
      step(extra);
    }
  }

  void end_step() {
    ++number;
    begin_step();
  }

  // A second optimizer has stepped.
  void extend_step() {
    emit(StepBegin{.id = ++token_, .number = number, .plan = plans.back(), .extends_previous = true},
         "train");
  }

  const StepTotals& finish() {
    converter.assembler().finish(now);
    take_notices();
    return converter.totals().steps.at("train");
  }

  Planner planner;
  Converter converter;
  Watchdog watchdog;
  Nanos now = kSecond;
  ThreadId thread = 1;
  int64_t number = 0;
  StepId step_id = 0;
  Level level = Level::Steps;
  bool is_in_repeated_call = false;
  bool is_past_loop = false;
  // What the sampled line is calling.
  std::vector<PythonFrame> library_frames;
  std::vector<Plan> plans;
  std::vector<Incident> incidents;

 private:
  void begin_step() {
    plans.push_back(planner.plan("train", Origin::Train, number, number));
    level = plans.back().level;
    step_id = ++token_;
    emit(StepBegin{.id = step_id, .number = number, .plan = plans.back(), .first = number == 0}, "train");
  }

  void take_notices() {
    while (const std::optional<Notice> notice = converter.notices().pop()) {
      incidents.push_back(std::get<Incident>(*notice));
    }
  }

  ThreadStack stack_;
  bool inside_op_ = false;
  uint64_t token_ = 0;
  Nanos next_check_ = now + 5_ms;
};

}  // namespace otelprof::testing
