// Shapes a step's tree into the spans of its trace, once the step has been chosen for export.
#pragma once

#include <cstddef>
#include <vector>

#include "model/step.h"

namespace otelprof {

// Gives a span to each phase that has none, and moves under it what ran during it.
void add_phase_spans(Step& step);

// Fills the time that no other span covers with the lines at which the step's thread was sampled.
void add_sampled_spans(Step& step);

// The nodes that get a span, parents first. The others are counted in their nearest kept ancestor's
// `folded`. The costliest stay, and a node is as costly as any of its descendants. Under a limit, those
// shorter than `negligible` go even if there is room.
std::vector<NodeIndex> fold(Step& step, size_t max_spans, Nanos negligible = 0);

}  // namespace otelprof
