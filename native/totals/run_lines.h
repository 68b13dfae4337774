// The lines at which a run spends the time that is in no usual step. A sample's part of the run is known only
// once the steps around it have been passed on, so each thread's samples wait in a log until then.
#pragma once

#include <deque>
#include <map>
#include <string_view>
#include <vector>

#include "model/step.h"

namespace otelprof {

enum class Activity : uint8_t {
  Import,
  // The thread builds a model, or reads its weights.
  Load,
  Run,
  // The thread runs without the GIL, as it also does while it spins for a device.
  Native,
  // The thread waits inside a request's span.
  Blocked,
  Wait,
  // The thread waits while another thread stands for the process. Such a sample counts only inside a request.
  WaitAside
};
inline constexpr std::array kActivityLabels{"import", "load", "run", "native", "blocked", "wait", "wait"};

struct RunLine {
  // Empty where no line of the user's is at work.
  Site site;
  Site library_site;
  Phase phase = Phase::Other;
  Activity activity = Activity::Run;
  // An automatic training step was open on the thread.
  bool in_training = false;
  Nanos time = 0;
  // How far `library_site` leads the other lines that `site` has called, in a running vote by time.
  Nanos lead = 0;
  // The number of gaps between steps in which the line was seen.
  uint64_t gaps = 0;
};

// A bounded table. The time of a line that finds no room stays in its part of the run, with no place.
class LineSums {
 public:
  void add(const RunLine& line);
  void add(const LineSums& other);
  [[nodiscard]] const std::vector<RunLine>& lines() const { return lines_; }

 private:
  std::vector<RunLine> lines_;
};

// One thread's samples, in order. Neighbours are merged to bound it.
class SampleLog {
 public:
  void add(Nanos time, const RunLine& line);
  // Removes the samples up to that time, and gives their sums.
  LineSums take_until(Nanos time);

 private:
  struct Stretch {
    Interval span;
    LineSums sums;
  };

  std::deque<Stretch> stretches_;
};

class RunLines {
 public:
  using ByPart = std::map<std::string_view, std::vector<RunLine>>;

  // Threads are as `StepBegin::python_thread` names them.
  void set_main_thread(uint64_t thread) { main_thread_ = thread; }
  // `log` has the main thread's samples from before any that `add` will get.
  void begin_with(SampleLog log) { threads_[main_thread_].log = std::move(log); }
  // The process spent this long before otelprof started, which it does when torch has been imported.
  void set_time_before_session(Nanos time) { before_session_ = time; }

  void add(uint64_t thread, Nanos time, const RunLine& line);
  void add(const Step& step, Nanos unix_offset);

  // The thread whose waits stand for the process's.
  [[nodiscard]] uint64_t leading_thread() const { return has_marked_steps_ ? last_thread_ : main_thread_; }
  [[nodiscard]] bool has_marked_steps() const { return has_marked_steps_; }
  // The costliest lines of each part, by its key in `RunTime::parts`.
  [[nodiscard]] ByPart by_part() const;

 private:
  struct ThreadSamples {
    SampleLog log;
    Nanos last_seen = 0;
    // The request under which the thread last began a step. Its end is 0 until it is known.
    uint64_t request_span = 0;
    int64_t request_unix_start = 0;
    Nanos request_end = 0;
  };

  ThreadSamples& samples_of(uint64_t thread, Nanos now);
  void add_gap_before(const Step& step, ThreadSamples& thread, Nanos unix_offset);

  std::map<uint64_t, ThreadSamples> threads_;
  uint64_t main_thread_ = 0;
  uint64_t last_thread_ = 0;
  bool last_was_training_ = false;
  bool has_marked_steps_ = false;
  // Windows do not end start-up.
  bool has_steps_ = false;
  Nanos last_end_ = 0;
  Nanos before_session_ = 0;
  LineSums start_up_;
  LineSums between_;
  // Samples between marked steps that lie in an open training step. They are that step's if it ends.
  LineSums between_in_training_;
};

}  // namespace otelprof
