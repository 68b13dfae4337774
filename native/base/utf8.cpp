#include "base/utf8.h"

namespace otelprof {
namespace {

bool is_continuation(char byte) { return (static_cast<uint8_t>(byte) & 0xC0U) == 0x80U; }

struct Sequence {
  size_t size;
  bool valid;
};

// A bad sequence spans the longest start of a good one, as the Unicode standard recommends.
Sequence sequence_at(std::string_view bytes) {
  const auto lead = static_cast<uint8_t>(bytes[0]);
  if (lead < 0xC2 || lead > 0xF4) {
    return {1, lead < 0x80};
  }
  const size_t size = size_t{2} + (lead >= 0xE0 ? 1 : 0) + (lead >= 0xF0 ? 1 : 0);
  // The second byte's range rules out overlong forms, surrogates and code points past U+10FFFF.
  uint8_t low = 0x80;
  uint8_t high = 0xBF;
  switch (lead) {
    case 0xE0: low = 0xA0; break;
    case 0xED: high = 0x9F; break;
    case 0xF0: low = 0x90; break;
    case 0xF4: high = 0x8F; break;
    default: break;
  }
  if (bytes.size() < 2 || static_cast<uint8_t>(bytes[1]) < low || static_cast<uint8_t>(bytes[1]) > high) {
    return {1, false};
  }
  size_t seen = 2;
  while (seen < size && seen < bytes.size() && is_continuation(bytes[seen])) {
    ++seen;
  }
  return {seen, seen == size};
}

}  // namespace

void append_code_point(std::string& text, uint32_t point) {
  if (point < 0x80) {
    text += static_cast<char>(point);
    return;
  }
  const unsigned trailing = 1U + (point >= 0x800 ? 1 : 0) + (point >= 0x10000 ? 1 : 0);
  text += static_cast<char>((0xFF80U >> trailing) | (point >> (6 * trailing)));
  for (unsigned left = trailing; left-- > 0;) {
    text += static_cast<char>(0x80U | ((point >> (6 * left)) & 0x3FU));
  }
}

std::string valid_utf8(std::string_view bytes) {
  std::string text;
  size_t copied = 0;
  for (size_t at = 0; at < bytes.size();) {
    const Sequence sequence = sequence_at(bytes.substr(at));
    if (!sequence.valid) {
      text.append(bytes.substr(copied, at - copied)).append("\xEF\xBF\xBD");
      copied = at + sequence.size;
    }
    at += sequence.size;
  }
  return text.append(bytes.substr(copied));
}

std::string_view first_bytes(std::string_view text, size_t bytes) {
  while (bytes > 0 && bytes < text.size() && is_continuation(text[bytes])) {
    --bytes;
  }
  return text.substr(0, bytes);
}

std::string_view first_characters(std::string_view text, size_t characters) {
  if (text.size() <= characters) {
    return text;
  }
  for (size_t at = 0; at < text.size(); ++at) {
    if (!is_continuation(text[at]) && characters-- == 0) {
      return text.substr(0, at);
    }
  }
  return text;
}

}  // namespace otelprof
