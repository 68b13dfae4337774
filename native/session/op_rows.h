// The `ops` table. A row stands for a step's calls of one op that have the same inputs, module and line. A
// row with no op has a module's time in Python, or the device work that no op launched.
#pragma once

#include <string>
#include <vector>

#include "model/step.h"

namespace otelprof {

// One recorded step, which is queued and dropped as a whole.
struct OpRows {
  // A JSON object, with the step's own row and its modules.
  std::string step;
  // Lines of JSON, in pieces that fit the channel. There is at least one piece.
  std::vector<std::string> pieces;
};

OpRows op_rows_of(const Step& step, std::string_view row, const std::vector<std::string_view>& phase_labels);

// Chooses the steps at level `ops` whose op rows are sent: the first few of each name, and then ever fewer.
class OpRowPacer {
 public:
  bool takes(const Step& step);

 private:
  struct OfName {
    int taken = 0;
    Nanos last = 0;
    Nanos period = 0;
  };

  SortedMap<OfName> by_name_;
};

}  // namespace otelprof
