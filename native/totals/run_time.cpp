#include "totals/run_time.h"

#include <algorithm>
#include <numeric>

namespace otelprof {
namespace {

constexpr size_t kMaxStretches = 256;
constexpr size_t kMaxThreads = 1024;

}  // namespace

Nanos CoveredTime::add(Interval step) {
  Stretch joined{step, step.length()};
  Nanos added = step.length();
  for (; !recent_.empty() && recent_.back().span.end >= step.start; recent_.pop_back()) {
    const auto& [span, covered] = recent_.back();
    const Nanos in_both = std::clamp<Nanos>(std::min(span.end, step.end) - std::max(span.start, step.start),
                                            0, std::min(covered, added));
    added -= in_both;
    joined = {{std::min(joined.span.start, span.start), std::max(joined.span.end, span.end)},
              joined.covered + covered - in_both};
  }
  if (recent_.size() == kMaxStretches) {
    recent_[1] = {{recent_[0].span.start, recent_[1].span.end}, recent_[0].covered + recent_[1].covered};
    recent_.pop_front();
  }
  recent_.push_back(joined);
  return added;
}

Nanos RunTime::add_to_its_thread(const Step& step) {
  const ThreadId thread = step.root().thread;
  // Threads are numbered as they come. The lowest is the main thread, and the next has most likely ended.
  if (by_thread_.size() == kMaxThreads && !by_thread_.contains(thread)) {
    by_thread_.erase(std::next(by_thread_.begin()));
  }
  return step.span().length() - by_thread_[thread].add(step.span());
}

void RunTime::add(const Step& step) {
  const Interval span = step.span();
  const Interval known = all_steps_.value_or(span);
  const bool is_window = step.begin.origin == Origin::Window;
  if (!is_window) {
    // Start-up lasts until the first step, whatever windows came before that.
    if (begin_ && !last_step_end_) {
      start_up_ = std::max(start_up_, span.start - known.start - std::reduce(paused_.begin(), paused_.end()));
    }
    last_step_end_ = std::max(last_step_end_.value_or(span.end), span.end);
  }
  all_steps_ = {std::min(known.start, span.start), std::max(known.end, span.end)};
  Nanos left = by_any_thread_.add(span);
  for (const Phase pause : kPauses) {
    const Nanos paused = std::min(step.time_in(pause), left);
    paused_[index(pause)] += paused;
    left -= paused;
  }
  Nanos& after_start_up = is_window ? in_windows_ : working_;
  (step.begin.first ? start_up_ : after_start_up) += left;
}

std::map<std::string_view, Nanos> RunTime::parts(const PhaseTimes& after) const {
  const Interval steps = all_steps_.value_or(Interval{end_, end_});
  const bool counts_windows = !begin_ || !last_step_end_;
  const Nanos working = working_ + (counts_windows ? in_windows_ : 0);
  Nanos between = steps.end - steps.start - start_up_ - working;
  Nanos last = begin_ ? std::max<Nanos>(end_ - steps.end, 0) : 0;
  std::map<std::string_view, Nanos> parts{
      {"start_up", start_up_ + std::max<Nanos>(steps.start - begin_.value_or(steps.start), 0)},
      {"steps", working}};
  for (const Phase pause : kPauses) {
    const Nanos paused = std::min(after[index(pause)], last);
    parts[kPhaseLabels[index(pause)]] = paused_[index(pause)] + paused;
    between -= paused_[index(pause)];
    last -= paused;
  }
  between = std::max<Nanos>(between, 0);
  const Nanos until_last_window =
      counts_windows ? 0 : std::min(steps.end - last_step_end_.value_or(steps.end), between);
  parts["between_steps"] = between - until_last_window;
  parts["after_last_step"] = last + until_last_window;
  return parts;
}

}  // namespace otelprof
