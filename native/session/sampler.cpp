#include "session/sampler.h"

#include <algorithm>
#include <ranges>
#include <utility>

namespace otelprof {
namespace {

constexpr size_t kMaxThreadsKnown = 256;
// A step that may turn out slow is worth more samples.
constexpr Nanos kOverdueSpeedUp = 8;

// The user's hooks run inside a backward pass too. So do custom gradients and recomputed layers, which are
// the model's.
bool is_in_hook(const ThreadStack& stack) {
  bool found = false;
  for (const auto& [function, line, method] : stack.frames) {
    if (function->name == "_engine_run_backward") {
      break;
    }
    if (function->name == "forward" || function->name == "backward" || function->name == "recompute_fn") {
      return false;
    }
    found = found || function->is_users;
  }
  return found;
}

// The phase of a model's method that the thread is running, such as `agent.act`. `Other` if there is none.
Phase phase_of_method(const ThreadStack& stack) {
  Phase phase = Phase::Other;
  for (const auto& [function, line, method] : stack.frames) {
    if (method != ModelMethod::None) {
      return method == ModelMethod::WithGrad ? Phase::Forward : Phase::NoGrad;
    }
    // A `forward` that calls no layer is known only by its name.
    phase = function->name == "forward" && function->is_users ? Phase::Forward : phase;
  }
  return phase;
}

bool is_in_model(const Step& step, const ThreadStack& stack, bool inside_op) {
  const Phase phase = step.phases.current();
  if (phase == Phase::Backward) {
    return !is_in_hook(stack);
  }
  if (phase == Phase::Graph) {
    return true;
  }
  // A library's loop around the model is part of generating. The user's callbacks are not.
  if (phase == Phase::Prefill || phase == Phase::Decode) {
    return step.passes.open_call || !stack.frames.front().function->is_users;
  }
  if (phase != Phase::Other && phase != Phase::Optimizer) {
    return step.passes.open_call.has_value();
  }
  // The loop's own function computes the loss, and may clip gradients or update parameters.
  const PythonFrame* own = innermost_of_user(stack);
  const bool is_loop = own == nullptr || own->function->calls_backward;
  return step.passes.open_call || (step.passes.in_forward ? inside_op || is_loop : inside_op && is_loop);
}

StackSample sample_of(const ThreadStack& stack, Phase phase, Nanos now, Nanos time) {
  const PythonFrame& innermost = stack.frames.front();
  return {.site = site_of(stack),
          .inner = innermost.function->is_users ? Site{} : site_of(innermost),
          .stack = format_stack(stack),
          .phase = phase,
          .count = 1,
          .time = time,
          .last_seen = now,
          .moments = {{now, time, std::hash<std::string>()(site_of(innermost).key())}}};
}

}  // namespace

bool went_idle(Step& step, const ThreadStack& stack) {
  const bool is_idle = stack.is_idle && step.begin.origin == Origin::Train && !step.passes.in_forward &&
                       !step.phases.saw_backward() && step.phases.current() == Phase::Other;
  if (is_idle) {
    step.phases.go_idle();
  }
  return is_idle;
}

void StackSampler::sample_worker(const Assembler::OpenSteps& steps, Nanos now) {
  constexpr Nanos kPeriod = 30 * kMillisecond;
  constexpr size_t kMaxSamples = 256;
  for (const auto& [id, step] : steps) {
    std::vector<WorkerSample>& samples = step->evidence.worker_samples;
    if (now >= worker_due_ && step->phases.current() == Phase::Data && samples.size() < kMaxSamples) {
      worker_due_ = now + kPeriod;
      if (WorkerSample sample = read_worker_(); !sample.site.empty()) {
        samples.push_back(std::move(sample));
      }
    }
  }
}

void StackSampler::sample(const Assembler::OpenSteps& steps, Nanos now) {
  if (read_worker_) {
    sample_worker(steps, now);
  }
  const bool is_urgent =
      std::ranges::any_of(steps, [](const auto& each) { return each.second->recording.overdue; });
  if (now < last_ + ((due_ - last_) / (is_urgent ? kOverdueSpeedUp : 1))) {
    return;
  }
  // Each sample stands for all the time since the last, so sums are unbiased even for steps shorter than
  // that.
  const Nanos time = last_ != 0 ? now - last_ : 0;
  last_ = due_ = now;
  in_marked_steps_.clear();
  for (const auto& [id, step] : steps) {
    if (step->begin.origin == Origin::Marked && !step->begin.tentative) {
      in_marked_steps_.insert(step->begin.python_thread);
    }
  }
  for (const auto& [id, step] : steps) {
    const bool is_waiting = step->threads.yield && step->threads.helpers.empty();
    if (step->begin.origin != Origin::Window && step->phases.pause() != Phase::Idle && !is_waiting) {
      due_ += kPeriodPerRead * sample(*step, now, time);
    }
  }
}

// An automatic step may turn out to be start-up, the time between marked steps, or what follows the last
// step.
void StackSampler::add_to_run(Step& step, const ThreadStack& stack, Phase phase, Nanos now, Nanos time) {
  if (in_marked_steps_.contains(step.begin.python_thread)) {
    return;
  }
  RunLine line = run_line_of(stack, stack.holds_gil || is_inside_op_(step.root().thread), time);
  line.phase = phase == Phase::Other && step.passes.open_call ? Phase::Forward : phase;
  line.in_training = true;
  run_lines_.add(step.begin.python_thread, now, line);
  // A parent may build an optimizer for its children, and never train.
  const bool awaits_children =
      phase != Phase::Data && std::ranges::any_of(stack.frames, [](const PythonFrame& frame) {
        return frame.function->file.find("/multiprocessing/") != std::string::npos &&
               (frame.function->name == "join" || frame.function->name == "start");
      });
  if (step.begin.first && trains_ && line.activity != Activity::Import && !awaits_children) {
    start_up_work_ += time;
  }
}

void StackSampler::watch_loop(Step& step, const ThreadStack& stack, Nanos now) {
  if (step.phases.inside(Phase::Backward) || step.phases.inside(Phase::Optimizer)) {
    knows_loop_ = !stack.is_past_loop;
  }
  step.progress.is_past_loop = knows_loop_ && stack.is_past_loop && !step.passes.in_forward &&
                               !step.phases.saw_backward() && step.phases.current() == Phase::Other;
  if (step.progress.is_past_loop) {
    const Site innermost = site_of(stack.frames.front());
    const std::optional<Nanos> cpu_time = read_cpu_time_ ? read_cpu_time_(step.root().thread) : std::nullopt;
    // A thread may be stuck while it holds the GIL, or spin without the GIL while it waits for a device.
    const bool runs_python = std::exchange(last_cpu_time_, cpu_time) < cpu_time && stack.holds_gil;
    if (std::exchange(last_innermost_, innermost) != innermost || runs_python) {
      step.progress.last_work_past_loop = now;
    }
  }
}

int StackSampler::sample(Step& step, Nanos now, Nanos time) {
  const std::vector<ThreadStack> stacks = read_stacks_(step.begin.python_thread, false);
  const ThreadStack* own = stacks.data();
  // A short statement between two calls that train is not a pause.
  if (own->frames.empty() || (step.recording.overdue && went_idle(step, *own))) {
    return stacks.front().reads;
  }
  step.progress.site = site_of(*own);
  if (std::exchange(handling_, own->handling) != own->handling) {
    handling_since_ = step.begin.id;
  }
  // A job may do all its training inside an `except` block.
  step.progress.handling = handling_since_ == step.begin.id ? own->handling : "";

  const Phase phase =
      step.passes.run_evaluates && step.phases.pause() == Phase::Eval ? Phase::Eval : step.phases.current();
  if (step.begin.origin == Origin::Train) {
    add_to_run(step, *own, phase, now, time);
    watch_loop(step, *own, now);
  }
  for (const ThreadStack& other : stacks | std::views::drop(1)) {
    if (phase != Phase::Backward && !other.is_pythons && !other.holds_gil &&
        not_autograds_.size() < kMaxThreadsKnown) {
      not_autograds_.insert(other.thread);
    }
    if (phase == Phase::Backward && !other.is_pythons && !not_autograds_.contains(other.thread) &&
        !is_in_hook(*own) && is_in_hook(other)) {
      // A GPU's backward pass runs on autograd's thread, while the step's own only waits.
      own = &other;
    } else if (other.holds_gil) {
      StackSample holder = sample_of(other, Phase::Other, now, time);
      holder.thread = other.name;
      step.evidence.add(std::move(holder));
    }
  }
  StackSample sample = sample_of(*own, phase, now, time);
  sample.inside_op = is_inside_op_(step.root().thread);
  sample.in_model = is_in_repeated_call_(step.root().thread) || is_in_model(step, *own, sample.inside_op);
  if (const Phase of_method = phase == Phase::Other ? phase_of_method(*own) : Phase::Other;
      of_method != Phase::Other) {
    sample.in_model = true;
    step.phases.sampled_in_model(of_method, step.passes.open_call ? 0 : time);
  }
  sample.may_be_no_grad = phase == Phase::Other && step.passes.run && step.begin.origin == Origin::Train;
  // In a backward pass the thread is always inside some node.
  sample.inside_op = sample.inside_op && (phase != Phase::Backward || sample.in_model);
  step.evidence.add(std::move(sample));
  return stacks.front().reads;
}

}  // namespace otelprof
