// torch's intra-op threads, on which a step waits in each parallel op. Only the monitor's thread uses this,
// so nothing here allocates.
#pragma once

#include <array>
#include <optional>
#include <span>

#include "record/events.h"
#include "sources/host/proc_file.h"

namespace otelprof {

std::array<char, 64> path_of(ThreadId thread, const char* file);
// Empty once the thread has ended.
std::optional<Nanos> cpu_time_of(ThreadId thread);

class HelperThreads {
 public:
  explicit HelperThreads(bool stay_open) : stay_open_(stay_open) {}

  // For a core, since the last call. `watched` are the threads that run steps.
  Nanos longest_wait(std::span<const ThreadId> watched);

 private:
  static constexpr size_t kMaxHelpers = 8;

  void find(std::span<const ThreadId> watched);

  bool stay_open_;
  Nanos found_at_ = 0;
  std::array<std::optional<ProcFile>, kMaxHelpers> files_;
  std::array<Nanos, kMaxHelpers> queued_{};
};

}  // namespace otelprof
