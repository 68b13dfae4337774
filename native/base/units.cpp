#include "base/units.h"

#include <algorithm>
#include <array>
#include <cmath>

namespace otelprof {
namespace {

// printf would follow the job's locale.
std::string to_tenths(double value) {
  const int64_t tenths = std::llround(value * 10);
  return std::to_string(tenths / 10) + "." + std::to_string(tenths % 10);
}

}  // namespace

std::string format_duration(Nanos time) {
  struct Unit {
    const char* name;
    double length;
    // The next unit takes over at this value.
    double limit;
  };
  constexpr std::array<Unit, 6> kUnits{{{" us", 1e3, 999.5},
                                        {" ms", 1e6, 999.5},
                                        {" s", 1e9, 179.5},
                                        {" min", 60e9, 179.5},
                                        {" h", 3600e9, 71.5},
                                        {" days", 86'400e9, HUGE_VAL}}};
  const Unit& unit = *std::ranges::find_if(
      kUnits, [&](const Unit& own) { return std::abs(static_cast<double>(time)) < own.length * own.limit; });
  const double value = static_cast<double>(time) / unit.length;
  const bool has_tenths = value < 9.95 && &unit != kUnits.data();
  return (has_tenths ? to_tenths(value) : std::to_string(std::llround(value))) + unit.name;
}

std::string format_bytes(uint64_t bytes) {
  constexpr std::array kUnits{"KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
  if (bytes < 1024) {
    return std::to_string(bytes) + " B";
  }
  size_t unit = 0;
  auto value = static_cast<double>(bytes) / 1024;
  while (value >= 1024) {
    value /= 1024;
    ++unit;
  }
  return to_tenths(value) + " " + kUnits[unit];
}

}  // namespace otelprof
