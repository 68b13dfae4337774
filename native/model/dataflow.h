#pragma once

#include <vector>

#include "model/tree.h"

namespace otelprof {

// What an op's tensors came from, within its step. An op that another op calls has the outermost one's.
struct Provenance {
  // The length of the longest chain of ops that ends in this one. 0 if it is unknown.
  uint32_t depth = 0;
  // No tensor from outside the step and no random number has gone into it.
  bool is_constant = false;
};

// For each node of a deep step. An op's results are the blocks that it allocates or overwrites, so
// ops on a device are known only if that device's allocations were recorded.
std::vector<Provenance> provenance_of(const Tree& tree, bool has_device_allocations);

}  // namespace otelprof
