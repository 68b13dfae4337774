#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

namespace otelprof {

// One bad byte fails a whole request in some decoders, so each becomes U+FFFD.
std::string valid_utf8(std::string_view bytes);

// Both take valid UTF-8 and cut between characters.
std::string_view first_bytes(std::string_view text, size_t bytes);
std::string_view first_characters(std::string_view text, size_t characters);

void append_code_point(std::string& text, uint32_t point);

}  // namespace otelprof
