#include "totals/run_lines.h"

#include <algorithm>
#include <functional>
#include <tuple>
#include <utility>

namespace otelprof {
namespace {

constexpr size_t kMaxSummedLines = 96;
constexpr size_t kLinesInPart = 24;
constexpr size_t kMaxLogStretches = 128;
constexpr size_t kMaxLoggedThreads = 64;
// A library's line is named only if its lead shows that it has this part of the time at least.
constexpr Nanos kLeastLeadDivisor = 5;

// Code with no line of the user's is told apart by the library's line.
bool is_same_line(const RunLine& one, const RunLine& other) {
  const auto key = [](const RunLine& line) {
    return std::tie(line.phase, line.activity, line.in_training, line.site);
  };
  return key(one) == key(other) && (!one.site.empty() || one.library_site == other.library_site);
}

RunLine share_of(RunLine line, double share) {
  line.time = static_cast<Nanos>(share * static_cast<double>(line.time));
  line.lead = static_cast<Nanos>(share * static_cast<double>(line.lead));
  return line;
}

void add_in_request(const LineSums& samples, LineSums& sums) {
  for (RunLine line : samples.lines()) {
    // An event loop that awaits something has no line of the user's, and may serve others meanwhile.
    if (line.activity >= Activity::Wait && !line.site.empty()) {
      line.activity = Activity::Blocked;
    }
    sums.add(line);
  }
}

std::vector<RunLine> costliest_of_part(const LineSums& all) {
  LineSums joined;
  for (RunLine line : all.lines()) {
    line.in_training = false;
    line.activity = std::min(line.activity, Activity::Wait);
    joined.add(line);
  }
  std::vector<RunLine> lines = joined.lines();
  std::ranges::sort(lines, std::greater(), &RunLine::time);
  lines.resize(std::min(lines.size(), kLinesInPart));
  for (RunLine& line : lines) {
    if (kLeastLeadDivisor * line.lead < line.time) {
      line.library_site = {};
    }
  }
  return lines;
}

}  // namespace

void LineSums::add(const RunLine& line) {
  if (line.time <= 0) {
    return;
  }
  const auto known = std::ranges::find_if(lines_, std::bind_front(is_same_line, std::cref(line)));
  if (known == lines_.end()) {
    if (lines_.size() == kMaxSummedLines) {
      lines_.erase(std::ranges::min_element(lines_, {}, &RunLine::time));
    }
    lines_.push_back(line);
    return;
  }
  known->time += line.time;
  known->gaps += line.gaps;
  known->lead += known->library_site == line.library_site ? line.lead : -line.lead;
  if (known->lead < 0) {
    known->lead = -known->lead;
    known->library_site = line.library_site;
  }
}

void LineSums::add(const LineSums& other) {
  for (const RunLine& line : other.lines_) {
    add(line);
  }
}

void SampleLog::add(Nanos time, const RunLine& line) {
  if (stretches_.size() == kMaxLogStretches) {
    // Merging the closest two blurs the least time.
    const auto joined_length = [](const auto& first) {
      return std::next(first)->span.end - first->span.start;
    };
    auto closest = stretches_.begin();
    for (auto first = closest; std::next(first) != stretches_.end(); ++first) {
      closest = joined_length(first) < joined_length(closest) ? first : closest;
    }
    const auto second = std::next(closest);
    closest->span.end = second->span.end;
    closest->sums.add(second->sums);
    stretches_.erase(second);
  }
  stretches_.emplace_back(Stretch{.span = {time, time}}).sums.add(line);
}

LineSums SampleLog::take_until(Nanos time) {
  LineSums taken;
  for (; !stretches_.empty() && stretches_.front().span.end <= time; stretches_.pop_front()) {
    taken.add(stretches_.front().sums);
  }
  if (!stretches_.empty() && stretches_.front().span.start < time) {
    auto& [span, sums] = stretches_.front();
    const double share = static_cast<double>(time - span.start) / static_cast<double>(span.length());
    const LineSums whole = std::exchange(sums, {});
    for (const RunLine& line : whole.lines()) {
      taken.add(share_of(line, share));
      sums.add(share_of(line, 1 - share));
    }
    span.start = time;
  }
  return taken;
}

RunLines::ThreadSamples& RunLines::samples_of(uint64_t thread, Nanos now) {
  if (threads_.size() >= kMaxLoggedThreads && !threads_.contains(thread)) {
    threads_.erase(std::ranges::min_element(threads_, {}, [&](const auto& entry) {
      return entry.first == main_thread_ ? INT64_MAX : entry.second.last_seen;
    }));
  }
  ThreadSamples& samples = threads_[thread];
  samples.last_seen = std::max(samples.last_seen, now);
  return samples;
}

void RunLines::add(uint64_t thread, Nanos time, const RunLine& line) {
  samples_of(thread, time).log.add(time, line);
}

void RunLines::add(const Step& step, Nanos unix_offset) {
  const Node& root = step.root();
  if (step.begin.origin != Origin::Window || !has_steps_) {
    last_end_ = std::max(last_end_, root.end);
  }
  if (step.begin.origin == Origin::Window) {
    // A window has no samples of its own, so those within it stay in the log.
    if (step.begin.first && !has_steps_) {
      start_up_.add(samples_of(main_thread_, root.end).log.take_until(root.end));
    }
    return;
  }
  const bool is_first = !std::exchange(has_steps_, true);
  if (is_first) {
    start_up_.add(samples_of(main_thread_, root.start).log.take_until(root.start));
  }
  last_thread_ = step.begin.python_thread;
  last_was_training_ = step.begin.origin == Origin::Train;
  has_marked_steps_ = has_marked_steps_ || !last_was_training_;
  ThreadSamples& thread = samples_of(last_thread_, root.end);
  if (last_was_training_) {
    between_in_training_ = {};
  } else if (!is_first) {
    add_gap_before(step, thread, unix_offset);
  }
  if (const SpanContext& parent = step.begin.parent; parent.span != thread.request_span) {
    thread.request_span = parent.span;
    thread.request_unix_start = parent.unix_start;
    thread.request_end = 0;
  }
  // Until the device has finished a marked step, the host only waits for it or works beside it.
  const Nanos end = last_was_training_ ? root.end : std::max(root.end, step.gpu.timing.end);
  const LineSums own = thread.log.take_until(end);
  if (step.begin.first && !step.begin.remainder) {
    start_up_.add(own);
  }
}

void RunLines::add_gap_before(const Step& step, ThreadSamples& thread, Nanos unix_offset) {
  const SpanContext& parent = step.begin.parent;
  const Nanos start = step.root().start;
  for (auto& [id, other] : threads_) {
    if (parent.ended_unix_end != 0 && other.request_unix_start == parent.ended_unix_start) {
      other.request_end = parent.ended_unix_end - unix_offset;
    }
  }
  LineSums gap;
  add_in_request(thread.log.take_until(std::min(thread.request_end, start)), gap);
  // A span with many steps under it may be a whole session, which waits for its client between them.
  const bool begins_request = parent.unix_start != 0 && parent.span != thread.request_span;
  gap.add(thread.log.take_until(begins_request ? std::min(parent.unix_start - unix_offset, start) : start));
  add_in_request(thread.log.take_until(start), gap);
  for (RunLine line : gap.lines()) {
    line.gaps = 1;
    if (line.activity != Activity::WaitAside) {
      (line.in_training ? between_in_training_ : between_).add(line);
    }
  }
}

RunLines::ByPart RunLines::by_part() const {
  std::map<std::string_view, LineSums> parts{{"start_up", start_up_}, {"between_steps", between_}};
  parts["start_up"].add({.activity = Activity::Import, .time = before_session_});
  parts["between_steps"].add(between_in_training_);
  if (const auto thread = threads_.find(last_was_training_ ? last_thread_ : main_thread_);
      thread != threads_.end()) {
    SampleLog log = thread->second.log;
    const LineSums before_last_step = log.take_until(last_end_);
    if (!has_steps_) {
      parts["between_steps"].add(before_last_step);
    }
    const LineSums rest = log.take_until(INT64_MAX);
    for (const RunLine& line : rest.lines()) {
      if (last_end_ == 0) {
        parts["start_up"].add(line);
      } else {
        const bool is_pause = std::ranges::count(kPauses, line.phase) != 0;
        parts[is_pause ? kPhaseLabels[index(line.phase)] : "after_last_step"].add(line);
      }
    }
  }
  ByPart costliest;
  for (const auto& [part, sums] : parts) {
    if (!sums.lines().empty()) {
      costliest[part] = costliest_of_part(sums);
    }
  }
  return costliest;
}

}  // namespace otelprof
