// What each thread has shown that it does, which says where its steps begin and end. Its tracker's mutex
// guards it.
#pragma once

#include <algorithm>
#include <atomic>
#include <map>
#include <string>

#include "record/events.h"

namespace otelprof {

enum class Role : uint8_t {
  // Each call of a model is a step.
  Infers,
  // It has built an optimizer, and none has stepped. Its steps are tentative until it is clear what they are.
  Prepares,
  // An optimizer has stepped on it, so its calls of a model are parts of training steps.
  Trains
};

struct ThreadState {
  Role role = Role::Infers;
  // It has trained inside a marked step, so the user's steps replace ours.
  bool marks_training = false;
  // Its last step that was found, if that had no parent. A fetch begins the next of that name.
  std::string found_name;
  bool found_was_tentative = false;
  // The step that a fetch has begun, and when that fetch ended.
  StepId fetching = 0;
  Nanos fetched_at = 0;
  // The user range that is its open step.
  uint64_t range_token = 0;
  StepId range_step = 0;
};

// Unlike the system's numbers, it is never given to a later thread.
inline uint64_t calling_thread() {
  static std::atomic<uint64_t> last = 0;
  constinit thread_local uint64_t own = 0;
  return own != 0 ? own : own = ++last;
}

class ThreadStates {
 public:
  // A server may start a thread for each request, so the oldest that only infers is forgotten.
  ThreadState& own() {
    constexpr size_t kMaxThreads = 1024;
    if (all.size() >= kMaxThreads && !all.contains(calling_thread())) {
      const auto idle = std::ranges::find_if(all, [](const auto& each) {
        return each.second.role == Role::Infers && each.second.range_step == 0 && each.second.fetching == 0;
      });
      all.erase(idle != all.end() ? idle : all.begin());
    }
    return all[calling_thread()];
  }

  // Only one thread prepares, and none once an optimizer has stepped.
  void become(Role role) {
    if (const auto last = all.find(preparing_); last != all.end() && last->second.role == Role::Prepares) {
      last->second.role = Role::Infers;
    }
    Role& current = own().role;
    current = std::max(current, role);
    preparing_ = current == Role::Prepares ? calling_thread() : 0;
  }
  [[nodiscard]] bool another_prepares() const { return preparing_ != 0 && preparing_ != calling_thread(); }

  std::map<uint64_t, ThreadState> all;

 private:
  uint64_t preparing_ = 0;
};

}  // namespace otelprof
