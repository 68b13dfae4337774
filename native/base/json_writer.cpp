#include "base/json_writer.h"

#include <cstdint>

namespace otelprof {

void append_hex(std::string& out, std::string_view bytes) {
  constexpr std::string_view kDigits = "0123456789abcdef";
  for (const char byte : bytes) {
    out += kDigits[static_cast<uint8_t>(byte) >> 4U];
    out += kDigits[static_cast<uint8_t>(byte) & 0xFU];
  }
}

void append_json_string(std::string& out, std::string_view text) {
  out += '"';
  size_t copied = 0;
  for (size_t at = 0; at < text.size(); ++at) {
    const char byte = text[at];
    if (byte == '"' || byte == '\\') {
      out.append(text.substr(copied, at - copied)) += '\\';
      copied = at;
    } else if (static_cast<uint8_t>(byte) < 0x20) {
      append_hex(out.append(text.substr(copied, at - copied)) += "\\u00", text.substr(at, 1));
      copied = at + 1;
    }
  }
  out.append(text.substr(copied)) += '"';
}

}  // namespace otelprof
