#pragma once

#include <string>

#include "base/time.h"

namespace otelprof {

// `60 us`, `412 ms`, `3.2 s`, `6.5 days`
std::string format_duration(Nanos time);
// `1.5 GiB`
std::string format_bytes(uint64_t bytes);

}  // namespace otelprof
