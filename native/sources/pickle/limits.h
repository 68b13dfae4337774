// Python's unpickler trusts the lengths and indices in a pickle, and a few bytes can build values that
// overflow the stack or take years to walk. One pass over the opcodes refuses those before anything is built.
#pragma once

#include <string_view>

namespace otelprof::pickle {

// Throws `std::invalid_argument`, with a cause for the user, unless loading the pickle and walking its values
// take time and memory in proportion to its size, which must be under 4 GiB.
//
// A shared value counts wherever it is used, except under the key `frames`. torch shares stacks, so the
// caller must walk each of those only once. The check ends at the first class or function, which the caller's
// unpickler must refuse.
void check_limits(std::string_view bytes);

}  // namespace otelprof::pickle
