#pragma once

#include <string>
#include <vector>

#include "model/step.h"

namespace otelprof {

// A step's collectives of one kind in one group.
struct CollectiveSums {
  std::string group;
  std::string kind;
  uint32_t group_size = 0;
  uint64_t calls = 0;
  int64_t bytes = 0;
  // From the start to the end of each. It is 0, and `times` is empty, unless all were timed.
  Nanos time = 0;
  // Of each call, so that ranks can be matched. Where there are many, neighbours are added up.
  std::vector<Nanos> times;
};

std::vector<CollectiveSums> collectives_of(const Step& step);

}  // namespace otelprof
