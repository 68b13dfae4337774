#include "totals/run_time.h"

#include <algorithm>

namespace otelprof {
namespace {

constexpr size_t kMaxRecent = 4096;

}  // namespace

Nanos RunTime::cover(Interval step) {
  Nanos before = 0;
  for (; !recent_.empty() && recent_.back().end >= step.start; recent_.pop_back()) {
    before += recent_.back().end - recent_.back().start;
    step = {std::min(step.start, recent_.back().start), std::max(step.end, recent_.back().end)};
  }
  if (recent_.size() == kMaxRecent) {
    recent_.pop_front();
  }
  recent_.push_back(step);
  return step.end - step.start - before;
}

void RunTime::add(const Step& step) {
  const Interval span = step.span();
  const Interval known = all_steps_.value_or(span);
  all_steps_ = {std::min(known.start, span.start), std::max(known.end, span.end)};
  Nanos left = cover(span);
  for (const Phase pause : kPauses) {
    const Nanos paused = std::min(step.time_in(pause), left);
    paused_[index(pause)] += paused;
    left -= paused;
  }
  (step.begin.first ? start_up_ : working_) += left;
}

std::map<std::string_view, Nanos> RunTime::parts(const PhaseTimes& after) const {
  const Interval steps = all_steps_.value_or(Interval{end_, end_});
  Nanos between = steps.end - steps.start - start_up_ - working_;
  Nanos last = begin_ ? std::max<Nanos>(end_ - steps.end, 0) : 0;
  std::map<std::string_view, Nanos> parts{
      {"start_up", start_up_ + std::max<Nanos>(steps.start - begin_.value_or(steps.start), 0)},
      {"steps", working_}};
  for (const Phase pause : kPauses) {
    const Nanos paused = std::min(after[index(pause)], last);
    parts[kPhaseLabels[index(pause)]] = paused_[index(pause)] + paused;
    between -= paused_[index(pause)];
    last -= paused;
  }
  parts["between_steps"] = std::max<Nanos>(between, 0);
  parts["after_last_step"] = last;
  return parts;
}

}  // namespace otelprof
