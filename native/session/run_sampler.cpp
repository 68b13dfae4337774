#include "session/run_sampler.h"

#include <pthread.h>

#include <algorithm>
#include <system_error>
#include <utility>

#include "base/clock.h"

namespace otelprof {
namespace {

constexpr Nanos kShortestGapPeriod = 15 * kMillisecond;
constexpr Nanos kShortestEarlyPeriod = 20 * kMillisecond;
// The early period grows with the process's age, so that one which never runs a model is soon left alone.
constexpr Nanos kEarlyPeriodsInAge = 200;

bool builds_a_model(const PythonFunction& function) {
  constexpr std::array<std::string_view, 3> kNames{"load_state_dict", "from_pretrained", "reset_parameters"};
  return std::ranges::count(kNames, function.name) != 0 || function.file.ends_with("/torch/nn/init.py");
}

// The frames outside a loop such as this only started the server.
bool runs_an_event_loop(const PythonFunction& function) {
  return function.name == "serve_forever" || function.file.ends_with("/asyncio/base_events.py") ||
         function.file.ends_with("/asyncio/runners.py");
}

EarlySampler* running_early_sampler = nullptr;

}  // namespace

RunLine run_line_of(const ThreadStack& stack, bool is_running, Nanos time) {
  const Activity running = stack.holds_gil ? Activity::Run : Activity::Native;
  RunLine line{.activity = is_running ? running : Activity::Wait, .time = time, .lead = time};
  if (const PythonFrame& innermost = stack.frames.front(); !innermost.function->is_users) {
    line.library_site = site_of(innermost);
  }
  for (const PythonFrame& frame : stack.frames) {
    const PythonFunction& function = *frame.function;
    if (function.is_users) {
      line.site = site_of(frame);
      break;
    }
    if (runs_an_event_loop(function)) {
      break;
    }
    if (function.file.starts_with("<frozen importlib")) {
      line.activity = Activity::Import;
      line.library_site = site_of(frame);
    } else if (builds_a_model(function) && line.activity != Activity::Import) {
      line.activity = Activity::Load;
    }
  }
  return line;
}

// A thread that waits for a core shows no CPU time, and one in a library's C code holds no GIL.
bool GapSampler::is_running(const ThreadStack& stack, Nanos time,
                            std::map<ThreadId, Nanos>& cpu_times) const {
  const auto thread = static_cast<ThreadId>(stack.system_thread);
  const std::optional<Nanos> cpu = thread != 0 && read_cpu_time_ ? read_cpu_time_(thread) : std::nullopt;
  if (!cpu) {
    return stack.holds_gil;
  }
  cpu_times[thread] = *cpu;
  const auto before = cpu_times_.find(thread);
  const bool was_always_running = before != cpu_times_.end() && 10 * (*cpu - before->second) >= 9 * time;
  return stack.holds_gil || was_always_running || read_cpu_time_(thread) > cpu || is_inside_op_(thread);
}

void GapSampler::sample(const Assembler::OpenSteps& steps, Nanos now) {
  if (now < due_) {
    return;
  }
  const Nanos time = now - std::exchange(last_, now);
  const auto is_training = [](const auto& open) { return open.second->begin.origin == Origin::Train; };
  if (time == now || (!lines_.has_marked_steps() && std::ranges::any_of(steps, is_training))) {
    return;
  }
  const auto is_in_step = [&](uint64_t thread) {
    return std::ranges::any_of(steps, [&](const auto& open) {
      const Step& step = *open.second;
      return step.begin.origin != Origin::Window && step.begin.python_thread == thread;
    });
  };
  // A server may start a thread for each request, so any thread may be about to take a step.
  const std::vector<ThreadStack> stacks = read_stacks_(lines_.leading_thread(), true);
  due_ = now + std::max(kShortestGapPeriod, kPeriodPerRead * stacks.front().reads);
  bool is_busy = std::ranges::any_of(
      steps, [](const auto& open) { return open.second->begin.origin == Origin::Marked; });
  std::vector<std::pair<uint64_t, RunLine>> samples;
  std::map<ThreadId, Nanos> cpu_times;
  for (const ThreadStack& stack : stacks) {
    if (!stack.frames.empty() && !is_in_step(stack.thread)) {
      samples.emplace_back(stack.thread, run_line_of(stack, is_running(stack, time, cpu_times), time));
      is_busy = is_busy || samples.back().second.activity != Activity::Wait;
    }
  }
  cpu_times_ = std::move(cpu_times);
  for (auto& [thread, line] : samples) {
    if (line.activity == Activity::Wait && (is_busy || thread != lines_.leading_thread())) {
      line.activity = Activity::WaitAside;
    }
    lines_.add(thread, now, line);
  }
}

// A fork holds this mutex, so that no child inherits it locked.
std::mutex& EarlySampler::process_mutex() {
  static std::mutex& mutex = *[] {
    const auto before = [] {
      process_mutex().lock();
      if (running_early_sampler != nullptr) {
        std::exchange(running_early_sampler, nullptr)->end_thread();
      }
    };
    const auto after = [] { process_mutex().unlock(); };
    pthread_atfork(before, after, after);
    return new std::mutex;
  }();
  return mutex;
}

void EarlySampler::start(ReadStacks read_stacks) {
  const std::scoped_lock lock(process_mutex());
  if (stopping_ || running_early_sampler != nullptr) {
    return;
  }
  log_.emplace();
  try {
    thread_ = std::make_unique<Thread>(
        "otelprof-early", [this, read = std::move(read_stacks),
                           thread = static_cast<uint64_t>(pthread_self())] { run(read, thread); });
    running_early_sampler = this;
  } catch (const std::system_error&) {
    log_.reset();
  }
}

std::optional<SampleLog> EarlySampler::stop() {
  const std::scoped_lock lock(process_mutex());
  if (running_early_sampler == this) {
    running_early_sampler = nullptr;
  }
  end_thread();
  return std::exchange(log_, std::nullopt);
}

void EarlySampler::run(const ReadStacks& read_stacks, uint64_t thread) {
  const Nanos began = monotonic_now();
  Nanos last = began;
  Nanos period = kShortestEarlyPeriod;
  OwnThreadCpu cpu;
  std::unique_lock lock(mutex_);
  try {
    while (!stop_requested_.wait_for(lock, std::chrono::nanoseconds(period), [this] { return stopping_; })) {
      const Nanos now = monotonic_now();
      const ThreadStack stack = std::move(read_stacks(thread, false).front());
      if (const Nanos time = now - std::exchange(last, now); !stack.frames.empty() && log_) {
        log_->add(now, run_line_of(stack, stack.holds_gil, time));
      }
      period =
          std::max({kShortestEarlyPeriod, kPeriodPerRead * stack.reads, (now - began) / kEarlyPeriodsInAge});
      cpu.count();
    }
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
    // The rest of this time stays in start-up, with no line.
  }
}

}  // namespace otelprof
