#include "base/units.h"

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
  const bool seconds = time >= kSecond;
  const double value = static_cast<double>(time) / static_cast<double>(seconds ? kSecond : kMillisecond);
  return (value < 9.95 ? to_tenths(value) : std::to_string(std::llround(value))) + (seconds ? " s" : " ms");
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
