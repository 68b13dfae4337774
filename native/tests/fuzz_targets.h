// Any bytes at all through the two parsers, and on to encoded spans. These also serve as a fuzzer's targets.
#pragma once

#include <doctest/doctest.h>

#include <cstring>
#include <string>
#include <string_view>

#include "base/utf8.h"
#include "model/device.h"
#include "model/kernel_names.h"
#include "session/pipeline.h"
#include "sources/cupti/decoder.h"
#include "sources/kineto/reader.h"

namespace otelprof::testing {

// Gives the spans that came out.
inline size_t import_any(std::string_view bytes, size_t piece = 1U << 20U) {
  const std::string text = valid_utf8(bytes);
  std::shared_ptr<kineto::Profile> profile;
  try {
    kineto::Reader reader;
    for (size_t at = 0; at < text.size(); at += piece) {
      reader.feed(std::string_view(text).substr(at, piece));
    }
    profile = reader.finish();
  } catch (const kineto::Unreadable&) {
    return 0;
  }
  Pipeline pipeline({.max_spans = text.size() % 2 == 0 ? size_t{0} : 5}, {},
                    std::make_shared<Planner>(ScheduleOptions{}), {}, Counting::Everything);
  const auto replay = pipeline.replay(profile, {});
  size_t spans = 0;
  while (pipeline.replay_step(*replay)) {
    for (bool has_all = false; !has_all;) {
      has_all = pipeline.publish();
      while (const std::optional<Channel::Message> message = pipeline.channel()->pop()) {
        for (ProtoReader reader(message->payload); !reader.done(); reader.next()) {
          ++spans;
        }
      }
    }
  }
  CHECK(spans > 0);
  return spans;
}

// Only a kernel's name is not the caller's: it is a pointer, which CUPTI is trusted with.
inline size_t decode_any(std::string_view bytes) {
  std::vector<uint8_t> record(bytes.begin(), bytes.end());
  const std::string name(bytes.substr(std::min(bytes.size(), sizeof(cupti::KernelRecord))));
  if (const size_t at = offsetof(cupti::KernelRecord, name); record.size() > at) {
    record.resize(std::max(record.size(), sizeof(cupti::KernelRecord)));
    const char* pointer = name.c_str();
    std::memcpy(&record[at], &pointer, sizeof pointer);
  }
  cupti::Launchers launchers;
  launchers.runtime.set();
  cupti::Decoder decoder;
  cupti::Batch batch;
  decoder.decode(record, launchers, {{0, INT64_MAX}, {1, INT64_MAX}}, batch);
  for (const LaunchedWork& each : batch.work) {
    CHECK((each.lost || (0 < each.work.start && each.work.start <= each.work.end)));
    CHECK(valid_utf8(each.work.name) == each.work.name);
    const std::string brief = short_kernel_name(each.work.name);
    CHECK(valid_utf8(brief) == brief);
  }
  return batch.work.size() + batch.launches.size();
}

}  // namespace otelprof::testing
