// One recording session. The drain thread holds the pipeline's lock for each pass over the rings. In a step,
// the job's threads reach only the recorder, the stepper and the planner.
#pragma once

#include <functional>
#include <memory>

#include "live/gpu.h"
#include "live/pipeline.h"
#include "live/watchdog.h"
#include "pace/stepper.h"
#include "probe/api.h"
#include "record/clock.h"

namespace otelprof {

struct EngineOptions {
  PaceOptions pace;
  ConvertOptions convert;
  Nanos stall_after = 60 * kSecond;
  bool gpu = true;
  Counting of_profiles = Counting::Nothing;
  ExporterCommand exporter;
  ReadStacks read_stacks;
};

class Engine final : public Pipeline {
 public:
  // Starts recording.
  Engine(const OtelprofProbe& probe, const EngineOptions& options);
  ~Engine() override { Engine::stop(); }
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;

  void wake() override;
  // Stops recording, and converts what is left.
  void stop() override;

  Gpu& gpu() { return *pacing_->gpu; }
  // Calls `ring` on the drain thread at that time, unless another alarm replaces it.
  void set_alarm(Nanos time, std::function<void()> ring);

 private:
  // A job thread may still be inside the stepper after a stop, so it shares in owning this.
  struct Pacing {
    Pacing(const OtelprofProbe& probe, const EngineOptions& options);
    std::shared_ptr<Gpu> gpu;
    Planner planner;
    Stepper stepper;
  };

  Engine(const OtelprofProbe& probe, const EngineOptions& options, const std::shared_ptr<Pacing>& pacing);
  void work(bool last) override;
  void catch_up() override { drain(); }
  void give_up() override { pacing_->stepper.stop(); }
  int64_t number_for(std::string_view name) override;
  void set_level(StepId id, Level level);
  Nanos drain();
  void take(Gpu::News news);

  std::shared_ptr<Pacing> pacing_;
  Watchdog watchdog_;
  TickScale scale_;
  TickHistory history_;
  bool stopped_ = false;
  Nanos alarm_time_ = 0;
  std::function<void()> alarm_;
};

}  // namespace otelprof
