#pragma once

#include <algorithm>
#include <cstddef>

#include "base/time.h"
#include "record/events.h"

namespace otelprof {

// A token bucket that limits the spans a second of a live process. Its sizes are in traces of `max_spans`.
class SpanBudget {
 public:
  // A step and its phases. These are free, because an application that has sampled a request expects it.
  static constexpr size_t kLeastSpans = 6;

  explicit SpanBudget(size_t max_spans)
      : trace_(static_cast<double>(max_spans)), balance_(kBurstTraces * trace_) {}

  // How many of the `wanted` spans a trace may have.
  size_t allowed(size_t wanted, Keep keep, Nanos now) {
    const auto elapsed = static_cast<double>(last_ != 0 ? std::max<Nanos>(now - last_, 0) : 0);
    last_ = std::max(last_, now);
    balance_ = std::min(balance_ + (trace_ * elapsed / kTracePeriod), kBurstTraces * trace_);
    const bool is_usual =
        keep == Keep::Early || keep == Keep::Periodic || keep == Keep::Parent || keep == Keep::AfterSlow;
    const double spare = balance_ - (is_usual ? kReservedTraces * trace_ : 0);
    const size_t most = kLeastSpans + static_cast<size_t>(std::max(spare, 0.0));
    // One whole request now and then says more than a few ops of each.
    return wanted <= most ? wanted : keep == Keep::Parent ? kLeastSpans : most;
  }

  void spend(size_t spans) { balance_ -= static_cast<double>(spans - std::min(spans, kLeastSpans)); }

 private:
  static constexpr double kTracePeriod = 10 * kSecond;
  static constexpr double kBurstTraces = 6;
  // Only steps that were slow or failed may take these.
  static constexpr double kReservedTraces = 3;

  double trace_;
  double balance_;
  Nanos last_ = 0;
};

}  // namespace otelprof
