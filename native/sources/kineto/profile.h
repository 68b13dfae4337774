// All that torch.profiler recorded in one stretch, whether it comes from a file or from the profiler itself.
#pragma once

#include <deque>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_set>
#include <vector>

#include "model/names.h"
#include "sources/kineto/scanner.h"

namespace otelprof::kineto {

inline constexpr std::string_view kStepPrefix = "ProfilerStep#";

struct Activity {
  [[nodiscard]] bool is_device_work() const { return kind >= Kind::Kernel && kind <= Kind::Memset; }
  // Older releases have no range of the engine's around a node.
  [[nodiscard]] bool is_backward_node() const;
  [[nodiscard]] bool is_allocation() const { return kind == Kind::Other && *name == "[memory]"; }
  [[nodiscard]] bool is_failed_allocation() const { return kind == Kind::Other && *name == "[OutOfMemory]"; }

  Nanos start = 0;
  Nanos end = 0;
  // In the file, from 1. Of two with the same times, torch writes the outer one first.
  size_t order = 0;
  const std::string* name = nullptr;
  const std::string* category = nullptr;
  // JSON members, with no braces. Most spans are folded away, so theirs are never decoded.
  std::string_view metadata;
  // Or a device, and a stream.
  int64_t process = 0;
  ThreadId thread = 0;
  Kind kind = Kind::Other;
  bool async = false;
  // What a launch shares with its work, and the number that Kineto gives an op. 0 is none.
  int64_t correlation = 0;
  int64_t external_id = 0;
  int64_t sequence = -1;
  bool backward = false;
  // Files do not hold these.
  const char* scope = nullptr;
  OpMeasures measures;
};

// Who recorded a file, as far as it says.
struct TraceOrigin {
  std::optional<int64_t> rank;
  std::optional<int64_t> world_size;
  std::optional<int64_t> process;
  std::string host;
};

class Profile {
 public:
  // `activity` has its times and place. The rest follows from the texts, which are valid UTF-8 and are
  // copied.
  Activity& add(Activity activity, const Value& category, const Value& name, std::string_view metadata);
  // Some runtimes also record a call on the lane of the device that it waits for, under the device's number.
  void move_calls_to_devices();
  // Adds this to every time.
  void shift(Nanos offset);

  [[nodiscard]] bool is_host(const Activity& activity) const {
    return !activity.is_device_work() && hosts_.contains(activity.process);
  }
  [[nodiscard]] Nanos end() const;
  // Why the profile has no kernels though the job ran some: `range_profiler`, `unknown_device_events` or
  // `no_kernels`. Otherwise it is empty.
  [[nodiscard]] std::string_view why_no_kernels() const;

  std::deque<Activity> activities;
  TraceOrigin origin;
  // It has inputs, allocations or Python calls.
  bool deep = false;
  // As torch names it, which for AMD is `cuda` too.
  const char* device_type = "cuda";
  bool cut_short = false;
  uint64_t unreadable = 0;
  // Events that were left out for having no time, and those whose impossible length was cut.
  uint64_t untimed = 0;
  uint64_t mistimed = 0;

 private:
  const std::string* intern(const Value& text);
  std::string_view keep(std::string_view text);

  StringMap<std::string> texts_;
  StringMap<Kind> kinds_;
  std::deque<std::string> arena_;
  std::unordered_set<int64_t> hosts_;
};

}  // namespace otelprof::kineto
