// What each thread has shown that it does, which says where its steps begin and end. Its tracker's mutex
// guards it.
#pragma once

#include <algorithm>
#include <atomic>
#include <map>
#include <optional>
#include <string>
#include <utility>

#include "record/events.h"
#include "schedule/training_pause.h"

namespace otelprof {

enum class Role : uint8_t {
  // Each call of a model is a step.
  Infers,
  // It has built an optimizer, and none has stepped. Its steps are tentative until it is clear what they are.
  Prepares,
  // An optimizer has stepped on it, so its calls of a model are parts of training steps.
  Trains
};

// A thread's latest forward and backward pass, until the thread ends a training step.
struct LatestPass {
  bool in_forward = false;
  bool has_backward = false;
  // The thread's last step ended with its backward pass, maybe for an optimizer of another thread's.
  bool ended_step = false;
  // Only a thread that has no loop reads the clock.
  Nanos began_at = 0;
  // The tracker's counts of steps, as the forward pass began and as the backward pass began or ended.
  uint64_t own_steps_before = 0;
  uint64_t helper_steps_before = 0;
};

struct ThreadState {
  Role role = Role::Infers;
  LatestPass pass;
  TrainingPause pause;
  // An optimizer has stepped on the thread after a backward pass of the thread's own.
  bool steps_itself = false;
  // The token of the outermost optimizer step that the thread is in.
  std::optional<uint64_t> optimizer_range;
  // Of its outermost backward pass.
  bool in_backward = false;
  bool backward_is_lean = false;
  bool optimises_input = false;
  int nested_passes = 0;
  // An optimizer that has stepped, while its range or a backward pass is still open.
  std::optional<uint64_t> stepped;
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

  [[nodiscard]] const ThreadState* find(uint64_t thread) const {
    const auto found = all.find(thread);
    return found != all.end() ? &found->second : nullptr;
  }

  // No thread prepares once an optimizer has stepped.
  void become(Role role) {
    Role& current = own().role;
    current = std::max(current, role);
    if (std::exchange(any_prepares_, current == Role::Prepares) && !any_prepares_) {
      for (auto& [number, thread] : all) {
        thread.role = thread.role == Role::Prepares ? Role::Infers : thread.role;
      }
    }
  }
  bool another_prepares() { return any_prepares_ && own().role != Role::Prepares; }

  std::map<uint64_t, ThreadState> all;

 private:
  bool any_prepares_ = false;
};

}  // namespace otelprof
