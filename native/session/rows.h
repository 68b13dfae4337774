// A step as a row of the run's history. `otelprof/model/history.py` has the same shape as a Python type.
#pragma once

#include <string>
#include <vector>

#include "base/json_writer.h"
#include "totals/sampled_lines.h"

namespace otelprof {

// The labels of all phases, in order, given those of the user's own.
std::vector<std::string_view> phase_labels(const std::vector<std::string>& own_phases);

// Lines, costliest first, with their phases' labels.
struct LabelledLines {
  LabelledLines(std::vector<SampledLine> all, const std::vector<std::string_view>& labels, size_t most);

  std::vector<SampledLine> lines;
  const std::vector<std::string_view>& labels;
};
void write(Json& out, const LabelledLines& labelled);

std::string_view outcome_of(const Step& step);
std::string row_of(const Step& step, Nanos unix_offset, const std::vector<std::string>& own_phases);

}  // namespace otelprof
