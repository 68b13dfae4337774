#include "model/device.h"

#include <cxxabi.h>

#include <algorithm>
#include <cstdlib>
#include <memory>
#include <utility>

#include "base/utf8.h"

namespace otelprof {
namespace {

constexpr size_t kShortNameBytes = 120;

// The last part of the qualified name that the text starts with.
std::string_view take_identifier(std::string_view& rest) {
  constexpr std::string_view kAnonymous = "(anonymous namespace)::";
  while (true) {
    const std::string_view word = rest.substr(0, rest.find_first_of("<(:,>"));
    rest.remove_prefix(word.size());
    if (!rest.starts_with("::") && !rest.starts_with(kAnonymous)) {
      return word;
    }
    rest.remove_prefix(rest.starts_with("::") ? 2 : kAnonymous.size());
  }
}

void skip_return_type(std::string_view& rest) {
  if (rest.starts_with("void ")) {
    rest.remove_prefix(5);
    return;
  }
  // As in `std::enable_if<!(false), void>::type kernel<…>(…)`.
  constexpr std::string_view kEnd = ">::type ";
  if (const size_t end = rest.find(kEnd);
      rest.starts_with("std::enable_if<") && end != std::string_view::npos) {
    rest.remove_prefix(end + kEnd.size());
  }
}

}  // namespace

std::string demangled(const char* name) {
  const bool mangled = std::string_view(name).starts_with("_Z");
  const std::unique_ptr<char, void (*)(void*)> plain(
      mangled ? abi::__cxa_demangle(name, nullptr, nullptr, nullptr) : nullptr, std::free);
  return plain ? plain.get() : name;
}

std::string short_kernel_name(std::string_view name) {
  const std::string plain = name.starts_with("_Z") ? demangled(std::string(name).c_str()) : "";
  std::string_view rest = plain.empty() ? name : plain;
  skip_return_type(rest);
  std::string_view word = take_identifier(rest);
  // CUTLASS has a few entry points for all its kernels.
  if ((word == "Kernel" || word == "Kernel2" || word == "device_kernel") && rest.starts_with('<')) {
    rest.remove_prefix(1);
    word = take_identifier(rest);
  }
  return std::string(first_bytes(word.empty() ? name : word, kShortNameBytes));
}

void DeviceActivity::add(const DeviceMemory& reading) {
  const auto known = std::ranges::find_if(memory, [&](const DeviceMemory& each) {
    return each.device.index == reading.device.index && each.device.type == reading.device.type;
  });
  if (known == memory.end()) {
    memory.push_back(reading);
  } else {
    known->peak = std::max(std::exchange(*known, reading).peak, reading.peak);
  }
}

Nanos DeviceActivity::busy_time() const {
  Nanos most = 0;
  for (const auto& [device, use] : devices) {
    most = std::max(most, length_of(use.busy));
  }
  return most;
}

std::vector<Interval> united(std::vector<Interval> intervals) {
  std::ranges::sort(intervals, {}, &Interval::start);
  size_t count = 0;
  for (const Interval& interval : intervals) {
    if (count != 0 && interval.start <= intervals[count - 1].end) {
      intervals[count - 1].end = std::max(intervals[count - 1].end, interval.end);
    } else {
      intervals[count++] = interval;
    }
  }
  intervals.resize(count);
  return intervals;
}

Nanos length_of(const std::vector<Interval>& united) {
  Nanos length = 0;
  for (const Interval& interval : united) {
    length += interval.end - interval.start;
  }
  return length;
}

}  // namespace otelprof
