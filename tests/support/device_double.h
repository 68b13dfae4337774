// The made-up device that the doubles of CUPTI and of the driver share. They are as awkward as the real ones
// may be, and abort on what would harm a real job.
#pragma once

#include <unistd.h>

#include <array>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <map>
#include <mutex>
#include <random>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "sources/cupti/abi.h"

namespace otelprof::cupti::made_up {

inline int64_t now() { return std::chrono::steady_clock::now().time_since_epoch().count(); }

inline int setting(const char* name, int otherwise = 0) {
  const char* text = std::getenv(name);
  return text != nullptr ? std::atoi(text) : otherwise;
}

[[noreturn]] inline void fail(const char* what) {
  std::fprintf(stderr, "the CUPTI double: %s\n", what);
  std::abort();
}

struct Record {
  std::array<uint8_t, 256> bytes{};
  // Of work on the device, which CUPTI stamps only once it has ended.
  int64_t start = 0;
  int64_t end = 0;
  bool zero_times = false;
  bool false_end = false;
};

struct Buffer {
  uint8_t* bytes = nullptr;
  size_t size = 0;
  std::vector<Record> records;
};

struct Device {
  const pid_t owner = getpid();
  const uint32_t version = setting("DOUBLE_VERSION", 130001);
  std::recursive_mutex mutex;
  std::mt19937 random{static_cast<unsigned>(setting("DOUBLE_SEED"))};
  BufferRequested requested = nullptr;
  BufferCompleted completed = nullptr;
  uint64_t (*clock)() = [] {
    return static_cast<uint64_t>(std::chrono::system_clock::now().time_since_epoch().count());
  };
  bool has_own_clock = true;
  uint64_t first_ticks = clock();
  int64_t first_time = now();
  // Once CUPTI has been used, launches stay slower.
  bool was_used = false;
  int switches = 0;
  std::set<RecordKind> kinds;
  std::set<std::pair<RecordKind, uint32_t>> left_out;
  bool subscribed = setting("DOUBLE_SUBSCRIBED") != 0;
  bool capturing = false;
  int flush_result = 0;
  int calls = 0;
  std::deque<Buffer> buffers;
  std::set<std::string> names;
  uint32_t correlation = 0;
  size_t dropped = 0;
};

inline Device& device = *new Device;

inline void refuse_during_capture() {
  if (device.capturing) {
    fail("CUPTI was switched during the capture of a graph");
  }
}

inline std::unique_lock<std::recursive_mutex> enter() {
  if (getpid() != device.owner) {
    fail("called from a forked child");
  }
  return std::unique_lock(device.mutex);
}

}  // namespace otelprof::cupti::made_up
