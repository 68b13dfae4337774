// A process's groups and its last collectives. The threads that launch them write this straight into the
// channel, so it is whole even if the process aborts inside one. The exporter reads it.
#pragma once

#include <array>
#include <cstdint>
#include <string>

#include "record/events.h"

namespace otelprof {

struct Trail {
  static constexpr size_t kMaxGroups = 64;
  static constexpr size_t kMaxCalls = 256;

  struct Group {
    std::array<char, 64> name;
    std::array<char, 64> description;
    // As in `0-12/4,15`. It is empty if they are unknown, or do not fit.
    std::array<char, 512> members;
    uint32_t size;
    bool is_on_device;
    // Without sends and receives, which differ between ranks by design.
    uint64_t launched;
  };

  // A `Site` of a fixed size. A text that is too long loses its start.
  struct CallSite {
    std::array<char, 256> file;
    std::array<char, 128> function;
    int32_t line;
  };

  struct Call {
    // Counts from 1 over all groups. It is 0 while the rest is being written.
    uint64_t ticket;
    uint64_t sequence;
    int32_t group;
    int32_t peer;
    int64_t bytes;
    Nanos unix_start;
    // On the host. It is 0 until then.
    Nanos unix_end;
    int64_t step;
    Phase phase;
    bool has_failed;
    // Nothing on the host shows when it ends, so `unix_end` is only the end of its launch.
    bool is_unwatched;
    uint8_t dimensions;
    std::array<int64_t, 5> sizes;
    std::array<char, 16> kind;
    std::array<char, 24> dtype;
    CallSite site;
  };

  uint32_t group_count;
  uint64_t last_ticket;
  std::array<Group, kMaxGroups> groups;
  std::array<Call, kMaxCalls> calls;
};

// As `otelprof/model/collectives.py` reads it.
std::string to_json(const Trail& trail);

}  // namespace otelprof
