#pragma once

#include <tuple>
#include <unordered_map>
#include <vector>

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
  // In order of time, outer ones first.
  Activities host;
  // Work on a device for which no launch was recorded.
  Activities unlaunched;
};

struct Partition {
  std::vector<ProfileStep> steps;
  // Work on a device, by the activity that launched it.
  std::unordered_map<const Activity*, Activities> launched;
};

// Steps are the profiler's own if it marked any, or else end with the optimizer. The rest is cut into
// windows.
Partition partition(const Profile& profile);

inline bool comes_first(const Activity* one, const Activity* other) {
  return std::tie(one->start, other->end, one->order) < std::tie(other->start, one->end, other->order);
}

}  // namespace otelprof::kineto
