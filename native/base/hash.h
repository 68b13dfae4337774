#pragma once

#include <cstdint>

namespace otelprof {

// The SplitMix64 finaliser: one to one, and neighbouring inputs give unrelated outputs.
constexpr uint64_t scramble(uint64_t value) {
  value = (value ^ (value >> 30U)) * 0xbf58476d1ce4e5b9ULL;
  value = (value ^ (value >> 27U)) * 0x94d049bb133111ebULL;
  return value ^ (value >> 31U);
}

// Maps all 64-bit values evenly onto [0, 1).
constexpr double as_fraction(uint64_t value) { return static_cast<double>(value >> 11U) * 0x1p-53; }

}  // namespace otelprof
