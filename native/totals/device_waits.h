// Why a device waits, by what the host was doing.
#pragma once

#include <string>
#include <vector>

#include "model/step.h"

namespace otelprof {

// The longest of a cost's intervals, which is its best evidence.
struct Longest {
  void offer(const Longest& other);

  Interval interval;
  TraceId trace;
  // Until its step is published, it has no trace and is not in Unix time.
  bool is_published = false;
};

// What one thing that the host does has cost the device.
struct HostCost {
  void operator+=(const HostCost& other);

  // `op`, `phase`, `range` or `python`. The table of kernels has `kernel`.
  std::string_view kind;
  // For `python`, the op that followed it, if no line is known.
  std::string name;
  // The call of the GPU's runtime, or the name of the copy.
  std::string call;
  Site site;
  uint64_t count = 0;
  Nanos time = 0;
  // See the tables of `DeviceWaits`.
  int64_t amount = 0;
  Longest longest;
};

struct DeviceWaits {
  // `idle` has the times within the host's step at which the device ran nothing.
  void add(const Step& step, int64_t device, const std::vector<Interval>& idle);
  // For the step that was added last.
  void note_published(TraceId trace, Nanos unix_offset);

  uint64_t steps = 0;
  Nanos time = 0;
  Nanos busy = 0;
  // In collectives, with no other kernel beside them.
  Nanos exposed = 0;
  Longest longest_exposed;
  // Time in which the device waited for the host's next launch.
  SortedMap<HostCost> gaps;
  // The same, before kernels that were shorter than that wait. The amount is their own time.
  SortedMap<HostCost> small_kernels;
  // The part of those two that followed from a synchronisation. The amount is the host's wait in it.
  SortedMap<HostCost> syncs;
  // The time of copies to and from pageable memory. The amount is in bytes.
  SortedMap<HostCost> pageable_copies;
  SortedMap<HostCost> kernels;
  bool has_unpublished = false;
  // The last synchronisation, and how much of the lead that it cost the host is still to be felt.
  std::string last_sync;
  Nanos lost_lead = 0;
};

}  // namespace otelprof
