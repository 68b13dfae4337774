#pragma once

#include <tuple>
#include <unordered_map>
#include <vector>

#include "model/step_ranges.h"
#include "sources/kineto/profile.h"

namespace otelprof::kineto {

using Activities = std::vector<const Activity*>;

// A step of a profile. An activity belongs, whole, to the step in which it began.
struct ProfileStep {
  Origin origin = Origin::Window;
  Nanos start = 0;
  Nanos end = 0;
  // The profiler's own range for the step, if it has one.
  const Activity* mark = nullptr;
  // The user's or an engine's range that makes it a step, if one does.
  const Activity* range = nullptr;
  // The profiler opened it and then stopped, before the job had done anything in it.
  bool is_stub = false;
  bool is_start_up = false;
  // In order of time, outer ones first.
  Activities host;
  // Work on a device for which no launch was recorded.
  Activities unlaunched;
};

struct Partition {
  std::vector<ProfileStep> steps;
  // When the last work on a device ended.
  Nanos device_end = 0;
  // Work on a device, by the activity that launched it.
  std::unordered_map<const Activity*, Activities> launched;
};

// Steps are the first of these that the profile has: ranges that `ranges` matches, an engine's iterations,
// the profiler's own steps, or those that an optimizer ends. The rest is cut into windows.
Partition partition(const Profile& profile, const StepRanges& ranges);

inline bool comes_first(const Activity* one, const Activity* other) {
  return std::tie(one->start, other->end, one->order) < std::tie(other->start, one->end, other->order);
}

}  // namespace otelprof::kineto
