// The `ops` table. A row stands for a step's calls of one op that have the same inputs, module and line.
#pragma once

#include <string>
#include <vector>

#include "model/step.h"

namespace otelprof {

// Lines of JSON, in pieces that fit the channel. `otelprof/model/rows.py` reads them.
std::vector<std::string> op_rows_of(const Step& step, std::string_view outcome,
                                    const std::vector<std::string_view>& phase_labels);

}  // namespace otelprof
