// Kineto's metadata as span attributes, and as the facts that the converter needs.
#pragma once

#include <deque>
#include <set>
#include <string>
#include <string_view>

#include "model/step.h"
#include "sources/kineto/profile.h"

namespace otelprof::kineto {

class Attributes final : public MetadataFormat {
 public:
  void write(const Metadata& metadata, const Node& node, SpanWriter& out) override;
  std::string inputs_in(const Metadata& metadata) override;
  std::vector<Input> decode(std::string_view text) override;
  void complete(const Metadata& metadata, Collective& collective) override;

 private:
  std::string_view name_for(std::string_view key, const SpanWriter& out);

  // A span's keys must outlive it.
  StringMap<std::string> names_;
  std::deque<std::string> numbered_;
  std::set<std::string> types_;
};

DeviceWork device_work_of(const Activity& activity);

struct MemoryReport {
  uint64_t address = 0;
  // Negative for a free.
  int64_t bytes = 0;
  DeviceMemory totals;
};
MemoryReport memory_report_of(const Activity& activity);

// `Input Dims` as `input_dims`.
std::string snake_case(std::string_view key);

}  // namespace otelprof::kineto
