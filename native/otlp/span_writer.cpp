#include "otlp/span_writer.h"

#include <array>

namespace otelprof {
namespace {

constexpr uint64_t kKindInternal = 1;
constexpr uint64_t kStatusError = 2;
constexpr uint32_t kSampledAndLocalityKnown = 0x101;
constexpr uint32_t kParentIsRemote = 0x200;

template <class T>
std::string_view bytes_of(const T& value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

}  // namespace

void SpanWriter::begin(const Header& header) {
  keys_.clear();
  dropped_attributes_ = events_ = 0;
  span_ = out_.open(2);
  ids(header.trace, header.span);
  if (header.parent != 0) {
    span_id(4, header.parent);
  }
  out_.bytes(5, header.name);
  out_.varint(6, kKindInternal);
  out_.fixed64(7, static_cast<uint64_t>(header.unix_start));
  out_.fixed64(8, static_cast<uint64_t>(header.unix_end));
  out_.fixed32(16, kSampledAndLocalityKnown | (header.parent_is_remote ? kParentIsRemote : 0));
}

void SpanWriter::end() {
  if (dropped_attributes_ != 0) {
    out_.varint(10, dropped_attributes_);
  }
  if (events_ > limits_.events) {
    out_.varint(12, events_ - limits_.events);
  }
  out_.close(span_);
}

void SpanWriter::foreign_attribute(std::string_view key, Encoded value) {
  if (has(key)) {
    ++dropped_attributes_;
  } else {
    attribute(key, value);
  }
}

void SpanWriter::link(const TraceId& trace, uint64_t span) {
  const size_t link = out_.open(13);
  ids(trace, span);
  out_.close(link);
}

void SpanWriter::error(std::string_view message) {
  const size_t status = out_.open(15);
  out_.bytes(2, message);
  out_.varint(3, kStatusError);
  out_.close(status);
}

void SpanWriter::ids(const TraceId& trace, uint64_t span) {
  out_.bytes(1, bytes_of(std::array{__builtin_bswap64(trace.high), __builtin_bswap64(trace.low)}));
  span_id(2, span);
}

void SpanWriter::span_id(uint32_t field, uint64_t id) { out_.bytes(field, bytes_of(__builtin_bswap64(id))); }

}  // namespace otelprof
