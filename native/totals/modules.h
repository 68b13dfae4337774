#pragma once

#include <string>

#include "model/step.h"

namespace otelprof {

struct ModuleTotal {
  std::string class_name;
  // What the module's forward passes allocated and had not freed when they returned, with its submodules.
  int64_t activations = 0;
};

// A deep step's modules, by path.
SortedMap<ModuleTotal> modules_of(const Step& step);

}  // namespace otelprof
