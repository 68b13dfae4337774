// A step as a row of the run's history. A key is left out where its value is the default.
#pragma once

#include <string>
#include <vector>

#include "model/step.h"

namespace otelprof {

// The labels of all phases, in order, given those of the user's own.
std::vector<std::string_view> phase_labels(const std::vector<std::string>& own_phases);

std::string_view outcome_of(const Step& step);
std::string row_of(const Step& step, Nanos unix_offset, const std::vector<std::string>& own_phases);
// The row that replaces that of a usual step, once the step has turned out to be unusual.
std::string replacement_of(std::string_view usual_row, std::string_view outcome, Nanos excess);

}  // namespace otelprof
