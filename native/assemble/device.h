// Adds kernels, copies and sets to a step.
#pragma once

#include <vector>

#include "model/step.h"

namespace otelprof {

// Adds work as a child of the range that launched it, and counts it. Gives its node, or the root if there was
// no room for one.
NodeIndex add_device_work(Step& step, NodeIndex launch, const DeviceWork& work, const Name& name, bool room);

// Once a step has all its work: finds when its devices were busy, and adds to `waits` when they only waited
// for other ranks.
void unite_device_work(Step& step, std::vector<Interval>& waits);
// What falls after the step's end stays in `waits`, for the steps that follow.
void charge_waits_for_ranks(Step& step, std::vector<Interval>& waits);

}  // namespace otelprof
