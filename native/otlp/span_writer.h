// Writes spans as the `spans` field of an OTLP `ScopeSpans`. All text given to it is valid UTF-8.
#pragma once

#include <algorithm>
#include <bit>
#include <concepts>
#include <cstdint>
#include <limits>
#include <string>
#include <string_view>
#include <vector>

#include "base/utf8.h"
#include "otlp/proto.h"
#include "record/events.h"

namespace otelprof {

// The SDK's span limits.
struct Limits {
  size_t attributes = 128;
  size_t events = 128;
  size_t value_characters = std::numeric_limits<size_t>::max();
};

// An `AnyValue` that was encoded earlier, within the limits.
struct Encoded {
  std::string_view bytes;
};

// Writes the body of an `AnyValue`.
template <class T>
void write_value(ProtoWriter& out, const T& value, const Limits& limits) {
  if constexpr (std::convertible_to<T, std::string_view>) {
    out.bytes(1, first_characters(value, limits.value_characters));
  } else if constexpr (std::same_as<T, bool>) {
    out.varint(2, value ? 1 : 0);
  } else if constexpr (std::integral<T>) {
    out.varint(3, static_cast<uint64_t>(value));
  } else if constexpr (std::floating_point<T>) {
    out.fixed64(4, std::bit_cast<uint64_t>(double{value}));
  } else {
    const size_t array = out.open(5);
    for (const auto& element : value) {
      if constexpr (std::same_as<decltype(element), const Encoded&>) {
        out.bytes(1, element.bytes);
      } else {
        const size_t any = out.open(1);
        write_value(out, element, limits);
        out.close(any);
      }
    }
    out.close(array);
  }
}

class SpanWriter {
 public:
  struct Header {
    TraceId trace;
    uint64_t span = 0;
    // 0 for a root.
    uint64_t parent = 0;
    bool parent_is_remote = false;
    std::string_view name;
    Nanos unix_start = 0;
    Nanos unix_end = 0;
  };

  explicit SpanWriter(const Limits& limits) : limits_(limits) {}

  // Between `begin` and `end`, all attributes stand together, and so do all events and all links.
  void begin(const Header& header);
  void end();

  template <class T>
  void attribute(std::string_view key, const T& value) {
    if (keys_.size() >= limits_.attributes) {
      ++dropped_attributes_;
      return;
    }
    keys_.push_back(key);
    key_value(9, key, value);
  }

  [[nodiscard]] bool has(std::string_view key) const { return std::ranges::find(keys_, key) != keys_.end(); }

  // For keys that are not ours, and so might repeat one.
  void foreign_attribute(std::string_view key, Encoded value);

  // `write_attributes` is given a function of key and value.
  template <class WriteAttributes>
  void event(std::string_view name, Nanos unix_time, WriteAttributes write_attributes) {
    if (events_++ >= limits_.events) {
      return;
    }
    const size_t event = out_.open(11);
    out_.fixed64(1, static_cast<uint64_t>(unix_time));
    out_.bytes(2, name);
    write_attributes([this](std::string_view key, const auto& value) { this->key_value(3, key, value); });
    out_.close(event);
  }

  void link(const TraceId& trace, uint64_t span);
  void error(std::string_view message);

  [[nodiscard]] const Limits& limits() const { return limits_; }
  [[nodiscard]] size_t size() const { return out_.size(); }
  std::string take() { return out_.take(); }

 private:
  template <class T>
  void key_value(uint32_t field, std::string_view key, const T& value) {
    const size_t pair = out_.open(field);
    out_.bytes(1, key);
    if constexpr (std::same_as<T, Encoded>) {
      out_.bytes(2, value.bytes);
    } else {
      const size_t any = out_.open(2);
      write_value(out_, value, limits_);
      out_.close(any);
    }
    out_.close(pair);
  }

  void ids(const TraceId& trace, uint64_t span);
  void span_id(uint32_t field, uint64_t id);

  Limits limits_;
  ProtoWriter out_;
  size_t span_ = 0;
  std::vector<std::string_view> keys_;
  size_t dropped_attributes_ = 0;
  size_t events_ = 0;
};

}  // namespace otelprof
