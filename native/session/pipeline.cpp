#include "session/pipeline.h"

#include <algorithm>
#include <thread>
#include <utility>

#include "base/clock.h"
#include "session/termination.h"

namespace otelprof {

namespace {

// The period varies, so that stack samples do not keep time with the job's steps.
constexpr Nanos kShortestPass = 5 * kMillisecond;
constexpr Nanos kLongestPass = 15 * kMillisecond;
// A fault that lasts for this many passes, which is 3 s, will not go away.
constexpr int kMaxFaultsInARow = 300;
constexpr std::chrono::microseconds kDeparturePoll{200};

}  // namespace

// The profile is in memory already, so its steps need no limits.
Replay::Replay(const std::shared_ptr<const kineto::Profile>& profile, const SpanContext& parent,
               const StepRanges& step_ranges, std::function<void(Step&)> on_finished)
    : player(profile, parent, step_ranges),
      assembler({UINT32_MAX / 2, SIZE_MAX, SIZE_MAX, SIZE_MAX}, losses, std::move(on_finished)) {
  losses.add("events", "unreadable", profile->unreadable);
  losses.add("events", "invalid_time", profile->untimed + profile->mistimed);
}

Pipeline::Pipeline(const ConvertOptions& options, ExporterCommand exporter, std::shared_ptr<Planner> planner,
                   CostModel costs, Counting counting)
    : counting_(counting),
      planner_(std::move(planner)),
      converter_(options, *planner_, costs),
      publisher_(converter_, std::move(exporter), [this] { return take_snapshot(); }) {}

std::shared_ptr<Channel> Pipeline::channel() {
  const std::scoped_lock lock(mutex_);
  return publisher_.channel();
}

void Pipeline::describe(std::string job) {
  const std::scoped_lock lock(mutex_);
  publisher_.describe(std::move(job));
}

void Pipeline::start_exporter() {
  const std::scoped_lock lock(mutex_);
  publisher_.start_exporter();
}

bool Pipeline::publish() {
  const std::scoped_lock lock(mutex_);
  return publisher_.publish(monotonic_now());
}

bool Pipeline::close(bool may_leave_early) {
  const std::scoped_lock lock(mutex_);
  return publisher_.close(monotonic_now(), may_leave_early);
}

void Pipeline::wake() {
  const std::scoped_lock lock(mutex_);
  if (!thread_ && !stopping_) {
    thread_ = std::make_unique<Thread>("otelprof-drain", [this] { run(); });
    is_running_ = true;
  }
}

// An internal error loses only the event or step that was being handled.
template <class Action>
void Pipeline::contained(Action action) {
  try {
    action();
  } catch (const std::exception& error) {
    try {
      const auto report = [&](const std::string& outcome) {
        converter_.notify(Warning{"internal error; " + outcome + " (" + valid_utf8(error.what()) + ")"},
                          true);
      };
      converter_.losses().add("events", "internal_error");
      if (++faults_in_a_row_ == kMaxFaultsInARow) {
        give_up();
        fatal_fault_ = valid_utf8(error.what());
        report("recording is off, and the job runs on");
      } else if (!std::exchange(has_warned_, true)) {
        report("an event or step is lost, and recording goes on");
      }
    } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch)
      // The next pass reports it, if there is memory by then.
    }
  }
}

void Pipeline::run() {
  std::unique_lock lock(mutex_);
  std::minstd_rand random(static_cast<uint32_t>(monotonic_now()));
  std::uniform_int_distribution<Nanos> period(kShortestPass, kLongestPass);
  OwnThreadCpu cpu;
  for (bool last = false; !last;) {
    stop_requested_.wait_for(lock, std::chrono::nanoseconds(period(random)),
                             [this] { return stopping_ || announced_ != answered_; });
    if (const uint64_t announcement = announced_; announcement != answered_) {
      contained([&] { answer(lock, announcement); });
      answered_ = announcement;
    }
    last = stopping_;
    if (!last && termination::is_pending()) {
      contained([&] { flush_and_terminate(); });
    }
    const int faults = faults_in_a_row_;
    if (fatal_fault_.empty()) {
      contained([&] { work(last); });
    }
    if (!last) {
      contained([&] { publisher_.publish(monotonic_now()); });
    }
    cpu.count();
    faults_in_a_row_ = faults_in_a_row_ == faults ? 0 : faults_in_a_row_;
  }
  is_running_ = false;
}

bool Pipeline::announce(Departure departure, Nanos longest) {
  const Nanos deadline = monotonic_now() + longest;
  departure_ = departure;
  const uint64_t announcement = ++announced_;
  while (is_running_ && answered_ != announcement) {
    if (monotonic_now() > deadline) {
      return false;
    }
    // Without the lock, the thread can miss any one notification.
    stop_requested_.notify_one();
    std::this_thread::sleep_for(kDeparturePoll);
  }
  return true;
}

void Pipeline::answer(std::unique_lock<std::mutex>& lock, uint64_t announcement) {
  const Departure departure = departure_;
  if (departure != Departure::None && fatal_fault_.empty()) {
    settle(departure == Departure::Finishes);
  }
  if (!publisher_.is_exporting() && !converter_.has_results() && steps_cut_off() == 0) {
    return;
  }
  publisher_.channel()->control().has_finished = departure == Departure::Finishes;
  publisher_.begin_flush(monotonic_now());
  // An exporter on a thread needs the GIL, which the caller holds.
  const bool waits = departure != Departure::None && publisher_.exports_in_a_process();
  while (waits && !publisher_.flush(monotonic_now()) && announced_ == announcement && !stopping_) {
    stop_requested_.wait_for(lock, kDeparturePoll);
  }
}

// A step in which the job dies is reported as such, and what follows the last optimizer step is no step.
uint64_t Pipeline::steps_cut_off() {
  if (departure_ != Departure::Finishes) {
    return 0;
  }
  return static_cast<uint64_t>(
      std::ranges::count_if(converter_.assembler().open_steps(), [](const auto& open) {
        const Step& step = *open.second;
        return step.begin.origin == Origin::Marked ? !step.only_fetched()
                                                   : step.begin.first && step.ran_a_model();
      }));
}

// If this takes too long, a timer ends the process.
void Pipeline::flush_and_terminate() {
  work(true);
  if (publisher_.has_anything()) {
    publisher_.begin_flush(monotonic_now());
    while (!publisher_.flush(monotonic_now())) {
      std::this_thread::sleep_for(kDeparturePoll);
    }
  }
  termination::deliver();
}

void Pipeline::stop() { stop_thread(thread_, mutex_, stopping_, stop_requested_); }

Snapshot Pipeline::snapshot() {
  const std::scoped_lock lock(mutex_);
  if (thread_ && fatal_fault_.empty()) {
    contained([&] { catch_up(); });
  }
  return take_snapshot();
}

Snapshot Pipeline::take_snapshot() {
  const Assembler& assembler = converter_.assembler();
  Snapshot snapshot{converter_.totals(), converter_.losses(), assembler.memory().failed_allocations()};
  // The converter does not count these, since they go on if the departure fails.
  snapshot.losses.add("steps", "still_open", steps_cut_off());
  snapshot.work = assembler.work().all();
  for (const auto& [unit, amount] : assembler.work().outside_steps()) {
    snapshot.totals.timed_work[unit] += amount;
  }
  snapshot.own_phases = assembler.own_phases();
  snapshot.run_time = snapshot.totals.run.parts(assembler.after_last_step(snapshot.totals.run.end()));
  snapshot.run_lines = converter_.run_lines().by_part();
  snapshot.stalled = has_stalled_step();
  snapshot.host_memory = host_memory();
  snapshot.collectives_started = assembler.collectives_started();
  snapshot.own_threads_cpu = OwnThreadCpu::total() - earlier_threads_cpu_;
  snapshot.fault = fatal_fault_;
  for (const auto& [device, count] : earlier_failed_allocations_) {
    snapshot.out_of_memory[device] += count;
  }
  if (assembler.last_activity() != 0) {
    snapshot.last_unix_activity = assembler.last_activity() + converter_.unix_offset();
  }
  for (const auto& [id, step] : assembler.open_steps()) {
    snapshot.pause = std::min(snapshot.pause, step->phases.pause());
    if (step->begin.origin == Origin::Marked) {
      ++entry_for(snapshot.in_flight, step->name.text).second;
    }
    if (!snapshot.open_step && step->begin.origin != Origin::Window) {
      snapshot.open_step = {step->name.text, step->begin.number, step->progress,
                            step->phases.current() == Phase::Collective};
    }
  }
  return snapshot;
}

void Pipeline::resume(const Snapshot& earlier) {
  const std::scoped_lock lock(mutex_);
  converter_.totals() = earlier.totals;
  converter_.losses() = earlier.losses;
  earlier_failed_allocations_ = earlier.out_of_memory;
  for (const auto& [name, totals] : earlier.totals.steps) {
    replayed_steps_[name] = static_cast<int64_t>(totals.steps);
  }
}

void Pipeline::charge(Nanos cost) {
  planner_->charge(cost);
  const std::scoped_lock lock(mutex_);
  converter_.totals().overhead += cost;
}

void Pipeline::count_loss(std::string_view what, std::string_view reason) {
  const std::scoped_lock lock(mutex_);
  converter_.losses().add(what, reason);
}

std::unique_ptr<Replay> Pipeline::replay(const std::shared_ptr<const kineto::Profile>& profile,
                                         const SpanContext& parent) {
  return std::make_unique<Replay>(profile, parent, converter_.options().step_ranges, [this](Step& step) {
    const std::scoped_lock lock(mutex_);
    converter_.take_replayed(step, counting_);
  });
}

bool Pipeline::replay_step(Replay& replay) {
  if (replay.player.steps_left() == 0) {
    return false;
  }
  replay.assembler.replay(replay.player.next_step([this](std::string_view name) {
    const std::scoped_lock lock(mutex_);
    return number_for(name);
  }));
  if (replay.player.steps_left() == 0) {
    const std::scoped_lock lock(mutex_);
    converter_.losses().add(replay.losses);
    for (const auto& [device, count] : replay.assembler.memory().failed_allocations()) {
      earlier_failed_allocations_[device] += counting_ == Counting::Everything ? count : 0;
    }
  }
  return true;
}

}  // namespace otelprof
