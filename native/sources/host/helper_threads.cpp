#include "sources/host/helper_threads.h"

#include <dirent.h>
#include <fcntl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <ctime>
#include <tuple>
#include <utility>

#include "base/clock.h"

namespace otelprof {
namespace {

constexpr Nanos kSearchPeriod = kSecond;
constexpr Nanos kLeastCpuTime = 50 * kMillisecond;

}  // namespace

std::array<char, 64> path_of(ThreadId thread, const char* file) {
  std::array<char, 64> text{};
  std::ignore = std::snprintf(text.data(), text.size(), "/proc/self/task/%u/%s", thread, file);
  return text;
}

std::optional<Nanos> cpu_time_of(ThreadId thread) {
  // This is how Linux numbers a thread's CPU clock.
  timespec cpu{};
  return clock_gettime(static_cast<clockid_t>((~thread << 3U) | 6U), &cpu) == 0
             ? std::optional((cpu.tv_sec * kSecond) + cpu.tv_nsec)
             : std::nullopt;
}

// OpenMP's threads keep the name of the thread that started them, and those of other pools are renamed.
void HelperThreads::find(std::span<const ThreadId> watched) {
  ProcFile own_name("/proc/self/comm", false);
  const std::string_view name = own_name.read();
  alignas(dirent64) std::array<char, 8192> entries{};
  const long folder = syscall(SYS_openat, AT_FDCWD, "/proc/self/task", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  const long size = syscall(SYS_getdents64, folder, entries.data(), entries.size());
  syscall(SYS_close, folder);
  size_t count = 0;
  for (long at = 0; at < size && count < kMaxHelpers;) {
    const auto* entry = reinterpret_cast<const dirent64*>(&entries[static_cast<size_t>(at)]);
    at += entry->d_reclen;
    const auto thread = static_cast<ThreadId>(number_at(entry->d_name, 0));
    if (thread != 0 && std::cmp_not_equal(thread, getpid()) && std::ranges::count(watched, thread) == 0 &&
        cpu_time_of(thread) > kLeastCpuTime &&
        ProcFile(path_of(thread, "comm").data(), false).read() == name) {
      queued_[count] =
          number_at(files_[count].emplace(path_of(thread, "schedstat").data(), stay_open_).read(), 1);
      ++count;
    }
  }
  for (; count < kMaxHelpers; ++count) {
    files_[count].reset();
  }
}

Nanos HelperThreads::longest_wait(std::span<const ThreadId> watched) {
  Nanos longest = 0;
  for (size_t at = 0; at < kMaxHelpers; ++at) {
    if (std::optional<ProcFile>& file = files_[at]) {
      const Nanos queued = number_at(file->read(), 1);
      longest = std::max(longest, queued - std::exchange(queued_[at], queued));
    }
  }
  if (const Nanos now = monotonic_now(); now - found_at_ > kSearchPeriod) {
    found_at_ = now;
    find(watched);
  }
  return longest;
}

}  // namespace otelprof
