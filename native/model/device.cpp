#include "model/device.h"

#include <algorithm>
#include <utility>

namespace otelprof {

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

std::vector<Interval> united(std::vector<Interval> some, const std::vector<Interval>& others) {
  some.insert(some.end(), others.begin(), others.end());
  return united(std::move(some));
}

std::vector<Interval> uncovered(const std::vector<Interval>& intervals, const std::vector<Interval>& covers) {
  std::vector<Interval> parts;
  for (Interval rest : intervals) {
    for (auto cover = std::ranges::upper_bound(covers, rest.start, {}, &Interval::end);
         cover != covers.end() && cover->start < rest.end; ++cover) {
      if (cover->start > rest.start) {
        parts.push_back({rest.start, cover->start});
      }
      rest.start = cover->end;
    }
    if (rest.start < rest.end) {
      parts.push_back(rest);
    }
  }
  return parts;
}

std::vector<Interval> overlap(Interval interval, const std::vector<Interval>& united) {
  std::vector<Interval> parts;
  for (auto each = std::ranges::upper_bound(united, interval.start, {}, &Interval::end);
       each != united.end() && std::max(each->start, interval.start) < interval.end; ++each) {
    if (each->length() > 0) {
      parts.push_back({std::max(each->start, interval.start), std::min(each->end, interval.end)});
    }
  }
  return parts;
}

bool contains(const std::vector<Interval>& united, Nanos time) {
  const auto first = std::ranges::upper_bound(united, time, {}, &Interval::end);
  return first != united.end() && first->start <= time;
}

Nanos length_of(const std::vector<Interval>& united) {
  Nanos length = 0;
  for (const Interval& interval : united) {
    length += interval.end - interval.start;
  }
  return length;
}

}  // namespace otelprof
