// The protobuf wire format, as much of it as OTLP's spans need.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <string>
#include <string_view>
#include <utility>

namespace otelprof {

enum class Wire : uint8_t { Varint = 0, Fixed64 = 1, Bytes = 2, Fixed32 = 5 };

class ProtoWriter {
 public:
  void varint(uint32_t field, uint64_t value) {
    char* out = tag(field, Wire::Varint, 0);
    finish(put_varint(out, value));
  }

  void fixed64(uint32_t field, uint64_t value) { fixed(field, Wire::Fixed64, value); }
  void fixed32(uint32_t field, uint32_t value) { fixed(field, Wire::Fixed32, value); }

  void bytes(uint32_t field, std::string_view value) {
    char* out = put_varint(tag(field, Wire::Bytes, value.size()), value.size());
    finish(std::ranges::copy(value, out).out);
  }

  // A nested message is what is written between `open` and `close`.
  size_t open(uint32_t field) {
    finish(tag(field, Wire::Bytes, 0) + 1);
    return size_;
  }

  void close(size_t body) {
    const size_t length = size_ - body;
    if (length >= 0x80) {
      widen_length(body, length);
    }
    put_varint(&buffer_[body - 1], length);
  }

  [[nodiscard]] size_t size() const { return size_; }

  // The buffer stays, warm, for the next message.
  std::string take() { return buffer_.substr(0, std::exchange(size_, 0)); }

 private:
  // Room for a tag and a varint.
  static constexpr size_t kSlack = 16;

  static char* put_varint(char* out, uint64_t value) {
    for (; value >= 0x80; value >>= 7U) {
      *out++ = static_cast<char>(value | 0x80U);
    }
    *out++ = static_cast<char>(value);
    return out;
  }

  char* room(size_t bytes) {
    if (size_ + bytes + kSlack > buffer_.size()) [[unlikely]] {
      buffer_.resize(2 * (size_ + bytes + kSlack));
    }
    return &buffer_[size_];
  }

  char* tag(uint32_t field, Wire wire, size_t payload) {
    return put_varint(room(payload), (field << 3U) | static_cast<uint32_t>(wire));
  }

  void finish(const char* end) { size_ = static_cast<size_t>(end - buffer_.data()); }

  template <class T>
  void fixed(uint32_t field, Wire wire, T value) {
    static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__);
    char* out = tag(field, wire, 0);
    std::memcpy(out, &value, sizeof value);
    finish(out + sizeof value);
  }

  void widen_length(size_t body, size_t length) {
    size_t extra = 0;
    for (size_t rest = length >> 7U; rest != 0; rest >>= 7U) {
      ++extra;
    }
    room(extra);
    std::memmove(&buffer_[body + extra], &buffer_[body], length);
    size_ += extra;
  }

  std::string buffer_;
  size_t size_ = 0;
};

// Reads what `ProtoWriter` wrote.
class ProtoReader {
 public:
  struct Field {
    uint32_t number = 0;
    uint64_t integer = 0;
    std::string_view bytes;
  };

  explicit ProtoReader(std::string_view message) : rest_(message) {}

  [[nodiscard]] bool done() const { return rest_.empty(); }

  Field next() {
    const uint64_t tag = varint();
    Field field{.number = static_cast<uint32_t>(tag >> 3U)};
    const auto wire = static_cast<Wire>(tag & 7U);
    if (wire == Wire::Varint) {
      field.integer = varint();
    } else if (wire == Wire::Bytes) {
      field.bytes = take(varint());
    } else {
      const std::string_view fixed = take(wire == Wire::Fixed64 ? 8 : 4);
      std::memcpy(&field.integer, fixed.data(), fixed.size());
    }
    return field;
  }

 private:
  uint64_t varint() {
    uint64_t value = 0;
    for (unsigned shift = 0; shift < 64 && !rest_.empty(); shift += 7) {
      const auto byte = static_cast<uint8_t>(take(1)[0]);
      value |= uint64_t{byte & 0x7FU} << shift;
      if (byte < 0x80) {
        break;
      }
    }
    return value;
  }

  std::string_view take(size_t bytes) {
    const std::string_view taken = rest_.substr(0, bytes);
    rest_.remove_prefix(taken.size());
    return taken;
  }

  std::string_view rest_;
};

}  // namespace otelprof
