#pragma once

#include <deque>

#include "model/host.h"

namespace otelprof {

// A thread's counters at one moment, as Linux gives them.
struct ThreadReading {
  Nanos time = 0;
  Nanos cpu = 0;
  // The kernel's part of `cpu`, in steps of a clock tick.
  Nanos system = 0;
  Nanos run_queue = 0;
  // How often it has been given a core.
  int64_t slices = 0;
  int64_t major_faults = 0;
  bool is_runnable = false;
  bool waits_for_gil = false;
  // Of the whole process, since the last reading.
  Nanos throttled = 0;
  Nanos paused = 0;
  // The longest that one of torch's intra-op threads has waited for a core.
  Nanos helper_queued = 0;
};

// Turns a thread's readings into its use of the host over any recent stretch. It reads no clock and no file.
class ThreadHistory {
 public:
  void add(const ThreadReading& reading);
  [[nodiscard]] HostUse between(Nanos start, Nanos end) const;

 private:
  struct Point {
    Nanos time = 0;
    HostUse so_far;
  };

  [[nodiscard]] HostUse at(Nanos time) const;

  ThreadReading last_;
  // Counted as waiting for a core, and perhaps still to appear in `run_queue`.
  Nanos unconfirmed_ = 0;
  std::deque<Point> points_;
};

}  // namespace otelprof
