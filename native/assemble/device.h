// Adds kernels, copies and sets to a step.
#pragma once

#include <vector>

#include "model/step.h"

namespace otelprof {

// Adds work as a child of the range that launched it, and counts it. Gives its node, or the root if there was
// no room for one.
NodeIndex add_device_work(Step& step, NodeIndex launch, const DeviceWork& work, const Name& name, bool room);

// Once a step has all its work: finds how long its devices were busy, and how long they only waited for
// other ranks. `waits` carries what falls after the step's end into the steps that follow.
void finish_device_work(Step& step, std::vector<Interval>& waits);
// The event may have been recorded during this step or any earlier one.
void add_device_event(Step& step, const DeviceEvent& event, bool open);

}  // namespace otelprof
