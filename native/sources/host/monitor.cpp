#include "sources/host/monitor.h"

#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <ctime>
#include <optional>
#include <random>
#include <ranges>
#include <span>
#include <utility>

#include "base/clock.h"
#include "sources/host/helper_threads.h"
#include "sources/host/proc_file.h"

namespace otelprof {
namespace {

constexpr Nanos kForgetAfter = 10 * kSecond;
// The period varies, so that readings do not keep time with the job's steps.
constexpr Nanos kShortestPeriod = 15 * kMillisecond;
constexpr Nanos kLongestPeriod = 35 * kMillisecond;
// If the monitor wakes later than this for no reason of its own, the whole process was stopped.
constexpr Nanos kLeastPause = 15 * kMillisecond;

class ThreadFiles {
 public:
  ThreadFiles(ThreadId thread, bool stay_open)
      : thread_(thread),
        schedule_(path_of(thread, "schedstat").data(), stay_open),
        status_(path_of(thread, "stat").data(), stay_open),
        system_call_(path_of(thread, "syscall").data(), stay_open) {}

  [[nodiscard]] ThreadId thread() const { return thread_; }

  // Empty once the thread has ended.
  std::optional<ThreadReading> read(const HostOptions& options) {
    const std::optional<Nanos> cpu = cpu_time_of(thread_);
    if (!cpu) {
      return std::nullopt;
    }
    const Nanos time = monotonic_now();
    const std::string_view schedule = schedule_.read();
    std::string_view status = status_.read();
    // The thread's name comes before its state, and may hold spaces.
    status.remove_prefix(std::min(status.rfind(')') + 2, status.size()));
    const std::string_view call = status.starts_with('S') ? system_call_.read() : "";
    const auto address = static_cast<uintptr_t>(number_at(call, 1));
    return ThreadReading{
        .time = time,
        .cpu = *cpu,
        .system = number_at(status, 12) * (kSecond / sysconf(_SC_CLK_TCK)),
        .run_queue = number_at(schedule, 1),
        .slices = number_at(schedule, 2),
        .major_faults = number_at(status, 9),
        // Without the scheduler's counts, a short sleep could not be told from a stolen core.
        .is_runnable = status.starts_with('R') && number_at(schedule, 2) != 0,
        .waits_for_gil =
            number_at(call, 0) == SYS_futex && options.gil_from <= address && address < options.gil_to};
  }

 private:
  ThreadId thread_;
  ProcFile schedule_;
  ProcFile status_;
  ProcFile system_call_;
};

Nanos throttled_in(std::string_view statistics) {
  if (const size_t at = statistics.find("throttled_usec "); at != std::string_view::npos) {
    return number_at(statistics.substr(at), 1) * kMicrosecond;
  }
  return number_at(statistics.substr(std::min(statistics.find("throttled_time "), statistics.size())), 1);
}

// The files, which only the monitor's thread can use.
class Reader {
 public:
  using Readings = std::array<std::optional<ThreadReading>, HostMonitor::kMaxThreads>;

  explicit Reader(const HostOptions& options) : options_(options) {}

  // `late` is how much later than planned the monitor has woken.
  Readings read(const HostMonitor::Threads& threads, Nanos late) {
    const Nanos queued = number_at(own_schedule_.read(), 1);
    const Nanos paused = late - (queued - std::exchange(own_queued_, queued));
    const Nanos throttled_so_far = throttled_in(quota_.read());
    const Nanos throttled = throttled_so_far - std::exchange(throttled_, throttled_so_far);
    const Nanos helper_queued = helpers_.longest_wait(threads);
    Readings readings;
    for (size_t place = 0; place < threads.size(); ++place) {
      std::optional<ThreadFiles>& files = files_[place];
      if (threads[place] == 0) {
        files.reset();
        continue;
      }
      ThreadFiles& own = files && files->thread() == threads[place]
                             ? *files
                             : files.emplace(threads[place], options_.has_own_descriptors);
      if (std::optional<ThreadReading>& reading = readings[place] = own.read(options_)) {
        reading->throttled = throttled;
        reading->helper_queued = helper_queued;
        reading->paused = paused >= kLeastPause ? paused : 0;
      }
    }
    return readings;
  }

  HostMemory memory() {
    const std::string_view pages = sizes_.read();
    const auto page = static_cast<uint64_t>(sysconf(_SC_PAGESIZE));
    // Pages of files are left out, because the kernel takes them back when it needs to.
    memory_.resident = page * static_cast<uint64_t>(number_at(pages, 1) - number_at(pages, 2));
    memory_.peak = std::max(memory_.peak, memory_.resident);
    memory_.mapped = page * static_cast<uint64_t>(number_at(pages, 5));
    memory_.first_mapped = memory_.first_mapped != 0 ? memory_.first_mapped : memory_.mapped;
    return memory_;
  }

 private:
  const HostOptions& options_;
  ProcFile quota_{options_.cpu_statistics, options_.has_own_descriptors};
  ProcFile own_schedule_{"/proc/thread-self/schedstat", options_.has_own_descriptors};
  ProcFile sizes_{"/proc/self/statm", options_.has_own_descriptors};
  std::array<std::optional<ThreadFiles>, HostMonitor::kMaxThreads> files_;
  HelperThreads helpers_{options_.has_own_descriptors};
  Nanos own_queued_ = 0;
  Nanos throttled_ = 0;
  HostMemory memory_;
};

}  // namespace

void HostMonitor::start() {
  const std::scoped_lock lock(mutex_);
  if (!thread_ && !stopping_) {
    thread_ = std::make_unique<Thread>("otelprof-host", [this] { run(); });
  }
}

void HostMonitor::stop() { stop_thread(thread_, mutex_, stopping_, stop_requested_); }

void HostMonitor::run() {
  if (options_.has_own_descriptors && !take_own_descriptors()) {
    return;
  }
  Reader files(options_);
  std::minstd_rand random(static_cast<uint32_t>(monotonic_now()));
  std::uniform_int_distribution<Nanos> period(kShortestPeriod, kLongestPeriod);
  OwnThreadCpu cpu;
  Nanos due = monotonic_now();
  std::unique_lock lock(mutex_);
  for (bool last = false;;) {
    const Threads threads = threads_;
    lock.unlock();
    const Reader::Readings readings = files.read(threads, monotonic_now() - due);
    const HostMemory memory = files.memory();
    cpu.count();
    lock.lock();
    memory_ = memory;
    for (size_t place = 0; place < threads.size() && unread_count_ < unread_.size(); ++place) {
      if (const std::optional<ThreadReading>& reading = readings[place]) {
        unread_[unread_count_++] = {threads[place], *reading};
      }
    }
    if (last) {
      return;
    }
    const std::chrono::nanoseconds wait(period(random));
    due = monotonic_now() + wait.count();
    last = stop_requested_.wait_for(lock, wait, [this] { return stopping_; });
  }
}

void HostMonitor::watch(ThreadId thread, Nanos now) {
  if (const auto found = watched_.find(thread); found != watched_.end()) {
    found->second.named_at = now;
  } else if (watched_.size() < kMaxThreads) {
    watched_[thread].named_at = now;
    const std::scoped_lock lock(mutex_);
    *std::ranges::find(threads_, 0) = thread;
  }
}

void HostMonitor::collect(Nanos now) {
  const std::scoped_lock lock(mutex_);
  for (const auto& [thread, reading] : std::span(unread_).first(std::exchange(unread_count_, 0))) {
    if (const auto found = watched_.find(thread); found != watched_.end()) {
      found->second.history.add(reading);
    }
  }
  std::erase_if(watched_, [&](const auto& each) { return now - each.second.named_at > kForgetAfter; });
  std::ranges::replace_if(threads_, [&](ThreadId thread) { return !watched_.contains(thread); }, 0);
}

HostUse HostMonitor::between(ThreadId thread, Nanos start, Nanos end) const {
  const auto found = watched_.find(thread);
  return found != watched_.end() ? found->second.history.between(start, end) : HostUse{};
}

HostMemory HostMonitor::memory() {
  const std::scoped_lock lock(mutex_);
  return memory_;
}

}  // namespace otelprof
