#pragma once

#include <bitset>
#include <span>
#include <string>
#include <vector>

#include "model/device.h"
#include "sources/cupti/abi.h"

namespace otelprof::cupti {

// Times are cycle counts still.
struct Batch {
  static constexpr size_t kMaxRecords = 250'000;

  std::vector<Launch> launches;
  std::vector<LaunchedWork> work;
  Losses losses;
};

// The API functions that start work on a device, by CUPTI's numbers.
struct Launchers {
  static constexpr uint32_t kMaxId = 2048;
  std::bitset<kMaxId> runtime;
  std::bitset<kMaxId> driver;
};
bool starts_work(std::string_view function);

// Turns CUPTI's records into plain ones, whose names live as long as it does.
class Decoder {
 public:
  // `record` runs to the end of its buffer. False if its times cannot be true.
  bool decode(std::span<const uint8_t> record, const Launchers& launchers, Batch& batch);

 private:
  std::string_view keep(std::string_view raw, bool mangled, Losses& losses);
  LaunchedWork work_of(const KernelRecord& record, Losses& losses);
  LaunchedWork work_of(const TransferRecord& record, Losses& losses);

  StringMap<std::string> names_;
  size_t name_bytes_ = 0;
};

}  // namespace otelprof::cupti
