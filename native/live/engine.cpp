#include "live/engine.h"

#include <algorithm>
#include <utility>

#include "live/tap.h"
#include "record/recorder.h"

namespace otelprof {
namespace {

// One op is enough of a heartbeat, and kernels would pile up in a step that may never end.
constinit thread_local bool listening_for_heartbeat = false;

}  // namespace

Engine::Pacing::Pacing(const OtelprofProbe& probe, const EngineOptions& options)
    : gpu(std::make_shared<Gpu>(probe, options.gpu)),
      planner(options.pace),
      stepper(
          planner,
          [this, &probe](OtelprofObserve what) {
            tap::set_deep(what == kOtelprofObserveOpsInDepth);
            probe.observe(what);
            gpu->want(what >= kOtelprofObserveOps && !listening_for_heartbeat);
          },
          std::bind_front(&Gpu::edge, gpu)) {}

Engine::Engine(const OtelprofProbe& probe, const EngineOptions& options)
    : Engine(probe, options, std::make_shared<Pacing>(probe, options)) {}

Engine::Engine(const OtelprofProbe& probe, const EngineOptions& options,
               const std::shared_ptr<Pacing>& pacing)
    : Pipeline(options.convert, options.exporter, {pacing, &pacing->planner}, tap::rehearse(probe),
               options.of_profiles),
      pacing_(pacing),
      watchdog_(converter_, pacing_->planner,
                {.set_level = std::bind_front(&Engine::set_level, this),
                 .cut_window = std::bind_front(&Stepper::cut_window, &pacing_->stepper),
                 .read_stacks = options.read_stacks,
                 .is_inside_op =
                     [&probe](ThreadId thread) {
                       return Recorder::instance().ask_thread_state(thread, probe.is_inside_op);
                     }},
                options.stall_after),
      scale_(Anchor::now()) {
  history_.add(scale_.latest());
  tap::connect(probe, {pacing_, &pacing_->stepper}, [this] { wake(); });
  pacing_->stepper.start();
}

void Engine::set_level(StepId id, Level level) {
  listening_for_heartbeat = !converter_.assembler().find(id)->records_ops;
  pacing_->stepper.set_level(id, level);
  listening_for_heartbeat = false;
}

void Engine::wake() {
  pacing_->stepper.share_position(channel());
  Pipeline::wake();
}

void Engine::set_alarm(Nanos time, std::function<void()> ring) {
  const std::scoped_lock lock(mutex_);
  alarm_time_ = time;
  alarm_ = std::move(ring);
}

void Engine::work(bool last) {
  Gpu::leave_calls_to_worker();
  const Nanos now = drain();
  if (last) {
    converter_.assembler().finish(now);
    return;
  }
  watchdog_.patrol(now);
  // With no probe, Python takes these requests.
  if (counting_ != Counting::SamplesOnly) {
    planner_->request_deep_steps(publisher_.channel()->control().capture.exchange(0));
  }
  if (alarm_ && now >= alarm_time_) {
    std::exchange(alarm_, nullptr)();
  }
}

Nanos Engine::drain() {
  // Taken first, so that the ops which launched it are all in this pass.
  Gpu::News news = gpu().take_news();
  scale_.advance(Anchor::now());
  history_.add(scale_.latest());
  converter_.set_unix_offset(unix_offset());
  Recorder::instance().drain(scale_, converter_.assembler());
  converter_.losses().add("events", "buffer_full", Recorder::instance().take_dropped());
  converter_.losses().add("steps", "too_many_open", pacing_->stepper.take_refused());
  take(std::move(news));
  converter_.assembler().advance(scale_.latest().time);
  return scale_.latest().time;
}

void Engine::take(Gpu::News news) {
  const auto time_of = [&](Nanos ticks) { return history_.time_of(static_cast<Ticks>(ticks)); };
  DeviceJoin& join = converter_.assembler().join();
  for (Launch& launch : news.batch.launches) {
    launch.time = time_of(launch.time);
    join.add(launch);
  }
  for (LaunchedWork& each : news.batch.work) {
    if (!each.lost) {
      each.work.start = time_of(each.work.start);
      each.work.end = std::max(time_of(each.work.end), each.work.start);
    }
    join.add(each);
    // So that a step which does nothing but replay graphs can overspend too.
    for (const auto& [id, step] : converter_.assembler().open_steps()) {
      step->launches_so_far += each.work.start >= step->root().start ? 1 : 0;
    }
  }
  if (news.delivered != 0) {
    join.delivered_up_to(time_of(static_cast<Nanos>(news.delivered)));
  }
  converter_.losses().add(news.batch.losses);
  planner_->charge(news.cost);
  converter_.totals().overhead += news.cost;
  for (std::string& text : news.remarks) {
    converter_.notify(Remark{std::move(text)});
  }
}

void Engine::stop() {
  if (std::exchange(stopped_, true)) {
    return;
  }
  tap::disconnect();
  gpu().stop();
  pacing_->stepper.stop();
  Pipeline::stop();
}

// With no probe, a profile is of the step that has just ended.
int64_t Engine::number_for(std::string_view name) {
  return counting_ == Counting::SamplesOnly ? pacing_->stepper.training_number() - 1
                                            : Pipeline::number_for(name);
}

}  // namespace otelprof
