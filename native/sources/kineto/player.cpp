#include "sources/kineto/player.h"

#include <algorithm>
#include <deque>
#include <optional>
#include <queue>
#include <utility>

#include "model/stacks.h"

namespace otelprof::kineto {
namespace {

struct Frame {
  std::string_view file;
  uint32_t line = 0;
  std::string_view function;
};

// Python's calls are named `file(line): function`.
std::optional<Frame> frame_of(std::string_view name) {
  const size_t close = name.rfind("): ");
  const size_t open = name.rfind('(', close);
  if (close == std::string_view::npos || open == std::string_view::npos) {
    return std::nullopt;
  }
  const std::optional<int64_t> line = Value{.text = name.substr(open + 1, close - open - 1)}.integer();
  return line ? std::optional(
                    Frame{name.substr(0, open), static_cast<uint32_t>(*line), name.substr(close + 3)})
              : std::nullopt;
}

bool is_users(const Frame& frame) { return looks_like_users(frame.file); }

ThreadId thread_of(const ProfileStep& step) {
  if (const Activity* range = step.mark != nullptr ? step.mark : step.range) {
    return range->thread;
  }
  const auto optimizer = std::ranges::find_if(
      step.host, [](auto* each) { return each->name->starts_with(kOptimizerStepPrefix); });
  if (optimizer != step.host.end()) {
    return (*optimizer)->thread;
  }
  return step.host.empty() ? 0 : step.host.front()->thread;
}

// No range marks a backward pass. It is a run of autograd's nodes, on any thread, during which the
// step's own thread starts nothing else.
std::deque<Activity> backward_passes(const Activities& host, ThreadId thread) {
  std::deque<Activity> passes;
  bool running = false;
  for (const Activity* activity : host) {
    if (activity->is_backward_node()) {
      if (!std::exchange(running, true)) {
        passes.push_back({.start = activity->start,
                          .name = &phase_name(Phase::Backward).text,
                          .thread = thread,
                          .kind = Kind::Phase});
      }
      passes.back().end = std::max(passes.back().end, activity->end);
    } else if (running && activity->thread == thread && activity->start >= passes.back().end &&
               !activity->async && (activity->kind == Kind::Op || activity->kind == Kind::Annotation)) {
      running = false;
    }
  }
  return passes;
}

// Turns one step's intervals into begins and ends, in order of time.
class StepPlayer {
 public:
  StepPlayer(const EventSink& emit, Attributes& attributes, const Partition& partition,
             const char* device_type, std::unordered_map<ThreadId, Activities>& lasting_calls)
      : emit_(emit),
        attributes_(attributes),
        partition_(partition),
        device_type_(device_type),
        lasting_calls_(lasting_calls) {}

  void play(const ProfileStep& step, ThreadId thread) {
    step_end_ = step.end;
    const Stamp start{step.start, thread, {}};
    if (step.mark != nullptr) {
      emit_(start, RangeMetadata{metadata_of(*step.mark)});
      play_launched(*step.mark, start);
    }
    for (const Activity* work : step.unlaunched) {
      play_work(*work, start, false);
    }
    const std::deque<Activity> passes = backward_passes(step.host, thread);
    Activities phases;
    std::ranges::transform(passes, std::back_inserter(phases), [](const Activity& pass) { return &pass; });
    Activities ranges;
    std::ranges::merge(phases, step.host, std::back_inserter(ranges), comes_first);
    for (const Activity* activity : ranges) {
      end_those_before(*activity);
      activity->is_allocation() || activity->is_failed_allocation() ? play_memory(*activity)
                                                                    : begin(*activity);
    }
    while (!ends_.empty()) {
      end_earliest();
    }
  }

 private:
  struct Range {
    const Activity* activity;
    // The user's innermost line, at or around it.
    std::optional<Frame> site;
    bool ended = false;
  };

  // Of two ranges that end together, the inner one, which began later, ends first.
  using End = std::pair<Nanos, int64_t>;

  void end(size_t index) {
    if (Range& range = ranges_[index]; !std::exchange(range.ended, true)) {
      emit_({range.activity->end, range.activity->thread, {}}, RangeEnd{index + 1, true});
    }
  }

  void end_earliest() {
    end(static_cast<size_t>(-ends_.top().second));
    ends_.pop();
  }

  // A range is inside another only if it ends inside it too. A launch is timed on the device's clock, and
  // may seem to outlast its op.
  void end_those_before(const Activity& next) {
    while (!ends_.empty() && ends_.top().first <= next.start && ends_.top().first < next.end) {
      end_earliest();
    }
    std::vector<size_t>& stack = stacks_[next.thread];
    const bool may_outlast = next.async || next.kind == Kind::Runtime;
    while (!stack.empty() && (ranges_[stack.back()].ended ||
                              (!may_outlast && ranges_[stack.back()].activity->end < next.end))) {
      end(stack.back());
      stack.pop_back();
    }
  }

  void begin(const Activity& activity) {
    const Stamp stamp{activity.start, activity.thread, *activity.name};
    std::vector<size_t>& stack = stacks_[activity.thread];
    const std::optional<Frame> own = activity.kind == Kind::Python ? frame_of(*activity.name) : std::nullopt;
    const std::optional<Frame> around = stack.empty() ? lasting_site(activity) : ranges_[stack.back()].site;
    if (own && is_users(*own) && activity.end > step_end_) {
      lasting_calls_[activity.thread].push_back(&activity);
    }
    ends_.emplace(activity.end, -std::ssize(ranges_));
    if (!activity.async) {
      stack.push_back(ranges_.size());
    }
    ranges_.push_back({&activity, own && is_users(*own) ? own : around});
    const uint64_t token = ranges_.size();
    emit_(stamp, RangeBegin{token, activity.kind, activity.async});
    describe(activity, token, own ? own : around);
    if (activity.kind != Kind::Phase) {
      emit_(stamp, RangeMetadata{metadata_of(activity), token});
    }
    play_launched(activity, stamp);
  }

  std::optional<Frame> lasting_site(const Activity& activity) {
    Activities& calls = lasting_calls_[activity.thread];
    while (!calls.empty() && calls.back()->end <= activity.start) {
      calls.pop_back();
    }
    return calls.empty() ? std::nullopt : frame_of(*calls.back()->name);
  }

  void describe(const Activity& activity, uint64_t token, const std::optional<Frame>& site) {
    const Stamp stamp{activity.start, activity.thread, {}};
    if (activity.kind != Kind::Op && activity.kind != Kind::Module && activity.kind != Kind::Python) {
      return;
    }
    if (const char* place = site ? site->file.data() : nullptr;
        std::exchange(sites_[activity.thread], place) != place) {
      const Frame frame = site.value_or(Frame());
      const std::string text = std::string(frame.file).append(frame.function);
      emit_({stamp.time, stamp.thread, text}, CallSite{frame.line, static_cast<uint32_t>(frame.file.size())});
    }
    if (activity.kind == Kind::Module) {
      // `nn.Module: Linear_3`
      const std::string_view instance = std::string_view(*activity.name).substr(kModulePrefix.size());
      emit_({stamp.time, stamp.thread, instance.substr(0, instance.rfind('_'))}, ModuleClass{});
    } else if (site || activity.sequence >= 0 || activity.scope != nullptr) {
      // A file does not say which of torch's threads ran an op, so all are taken for one.
      emit_(stamp, OpDescription{{token, activity.sequence, kUnknownThread,
                                  activity.backward ? kUnknownThread : 0, activity.scope}});
    }
    emit_(stamp, OpMeasures{activity.measures.flops, activity.measures.device_time, token});
  }

  void play_memory(const Activity& activity) {
    const Stamp stamp{activity.start, activity.thread, {}};
    const MemoryReport report = memory_report_of(activity);
    const auto bytes = static_cast<uint64_t>(std::abs(report.bytes));
    if (activity.is_failed_allocation()) {
      emit_(stamp, OutOfMemory{bytes, report.totals.device});
    } else if (report.bytes >= 0) {
      emit_(stamp, Allocation{report.address, bytes, report.totals.device, report.totals.allocated});
    } else {
      emit_(stamp, Free{report.address, bytes, report.totals.device});
    }
    if (report.totals.device.index >= 0) {
      emit_(stamp, report.totals);
    }
  }

  void play_launched(const Activity& launch, const Stamp& stamp) {
    if (const auto found = partition_.launched.find(&launch); found != partition_.launched.end()) {
      for (const Activity* work : found->second) {
        play_work(*work, stamp, true);
      }
    }
  }

  void play_work(const Activity& activity, const Stamp& stamp, bool launched) {
    DeviceWork work = device_work_of(activity);
    work.launched = launched;
    work.launched_at = launched ? stamp.time : 0;
    work.device_type = device_type_;
    emit_(stamp, RecordedWork{work, metadata_of(activity)});
  }

  Metadata metadata_of(const Activity& activity) {
    return {&attributes_, activity.metadata,
            activity.kind == Kind::Other ? *activity.category : std::string_view()};
  }

  const EventSink& emit_;
  Attributes& attributes_;
  const Partition& partition_;
  const char* device_type_;
  std::unordered_map<ThreadId, Activities>& lasting_calls_;
  Nanos step_end_ = 0;
  std::vector<Range> ranges_;
  std::unordered_map<ThreadId, std::vector<size_t>> stacks_;
  std::unordered_map<ThreadId, const char*> sites_;
  std::priority_queue<End, std::vector<End>, std::greater<>> ends_;
};

}  // namespace

Player::Player(std::shared_ptr<const Profile> profile, const SpanContext& parent,
               const StepRanges& step_ranges)
    : profile_(std::move(profile)), parent_(parent), partition_(partition(*profile_, step_ranges)) {}

RecordedStep Player::next_step(const std::function<int64_t(std::string_view)>& count) {
  const ProfileStep& step = partition_.steps.at(next_++);
  const std::string_view unranged = step.origin == Origin::Window ? "window" : "train";
  const std::string_view name = step.range != nullptr ? kIterationName : unranged;
  const Value number{
      .text = step.mark != nullptr ? std::string_view(*step.mark->name).substr(kStepPrefix.size()) : ""};
  const StepBegin begin{.id = next_,
                        .number = number.integer().value_or(count(name)),
                        .plan = {profile_->deep ? Level::Deep : Level::Ops, Keep::All},
                        .origin = step.origin,
                        .first = step.is_stub || step.is_start_up,
                        .remainder = step.is_stub,
                        .parent = parent_};
  const ThreadId thread = thread_of(step);
  return {
      {step.start, thread, name},
      begin,
      step.end,
      {partition_.steps.front().start, partition_.device_end},
      [this, &step, thread](const EventSink& emit) {
        StepPlayer(emit, attributes_, partition_, profile_->device_type, lasting_calls_).play(step, thread);
      }};
}

}  // namespace otelprof::kineto
