#include <algorithm>
#include <charconv>
#include <cstdlib>

#include "base/utf8.h"
#include "sources/kineto/scanner.h"

namespace otelprof::kineto {
namespace {

template <class Number, class... Base>
std::optional<Number> parse(std::string_view text, Base... base) {
  Number number{};
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number, base...);
  return error == std::errc() && end == text.end() ? std::optional(number) : std::nullopt;
}

// Takes `\uXXXX` off the front.
std::optional<uint32_t> take_unit(std::string_view& rest) {
  const auto unit =
      rest.starts_with("\\u") && rest.size() >= 6 ? parse<uint32_t>(rest.substr(2, 4), 16) : std::nullopt;
  rest.remove_prefix(unit ? 6 : 0);
  return unit;
}

std::optional<uint32_t> take_code_point(std::string_view& rest) {
  const std::optional<uint32_t> unit = take_unit(rest);
  if (!unit || *unit < 0xD800 || *unit > 0xDFFF) {
    return unit;
  }
  std::string_view after = rest;
  const uint32_t low = take_unit(after).value_or(0);
  if (*unit > 0xDBFF || low < 0xDC00 || low > 0xDFFF) {
    return 0xFFFD;
  }
  rest = after;
  return 0x10000 + ((*unit - 0xD800) << 10U) + (low - 0xDC00);
}

// Empty if the writer cannot have escaped this string, so that its backslashes are its own.
std::optional<std::string> unescaped(std::string_view rest) {
  constexpr std::string_view kEscapes = "\"\\/bfnrt";
  constexpr std::string_view kMeanings = "\"\\/\b\f\n\r\t";
  // `tools\train.py(3)` holds no tab.
  const bool is_path =
      rest.find(".py(") != std::string_view::npos && rest.find("\\\\") == std::string_view::npos;
  std::string text;
  while (!rest.empty()) {
    if (rest.front() == '"') {
      return std::nullopt;
    }
    if (rest.front() != '\\') {
      text += rest.front();
      rest.remove_prefix(1);
    } else if (const std::optional<uint32_t> point = take_code_point(rest)) {
      append_code_point(text, *point);
    } else {
      const size_t escape = rest.size() > 1 ? kEscapes.find(rest[1]) : std::string_view::npos;
      if (escape == std::string_view::npos || (is_path && kMeanings[escape] < ' ')) {
        return std::nullopt;
      }
      text += kMeanings[escape];
      rest.remove_prefix(2);
    }
  }
  return text;
}

// A decimal times a power of ten, rounded.
std::optional<int64_t> scaled(std::string_view digits, int64_t exponent) {
  const size_t point = std::min(digits.find('.'), digits.size());
  // The digits that are left of the result's own point. The next one rounds them.
  int64_t whole = static_cast<int64_t>(point) + exponent;
  int64_t result = 0;
  bool valid = !digits.empty() && whole < 64;
  for (size_t at = 0; valid && (at < digits.size() || whole > 0); ++at) {
    if (at == point && at < digits.size()) {
      continue;
    }
    const int digit = at < digits.size() ? digits[at] - '0' : 0;
    valid = digit >= 0 && digit <= 9 && (whole <= 0 || result < INT64_MAX / 20);
    if (valid && whole >= 0) {
      result = whole > 0 ? (10 * result) + digit : result + (digit / 5);
    }
    --whole;
  }
  return valid ? std::optional(result) : std::nullopt;
}

}  // namespace

std::optional<int64_t> Value::integer() const {
  // A tool that keeps numbers as doubles saves 7 as 7.0.
  return type <= Type::String ? parse<int64_t>(text.substr(0, text.size() - (text.ends_with(".0") ? 2 : 0)))
                              : std::nullopt;
}

std::optional<double> Value::real() const {
  return type <= Type::String ? parse<double>(text) : std::nullopt;
}

std::optional<Nanos> Value::microseconds() const {
  std::string_view digits = text;
  int64_t exponent = 3;
  if (const size_t mark = digits.find_first_of("eE"); mark != std::string_view::npos) {
    const std::string_view power = digits.substr(mark + 1);
    exponent += parse<int16_t>(power.substr(power.starts_with('+') ? 1 : 0)).value_or(INT16_MAX);
    digits = digits.substr(0, mark);
  }
  const bool negative = digits.starts_with('-');
  digits.remove_prefix(negative ? 1 : 0);
  const std::optional<Nanos> time = type <= Type::String ? scaled(digits, exponent) : std::nullopt;
  return time && negative ? -*time : time;
}

std::string Value::characters() const {
  if (type == Type::Array || type == Type::Object) {
    return {text.data() - 1, text.size() + 2};
  }
  if (type == Type::Word || text.find('\\') == std::string_view::npos) {
    return std::string(text);
  }
  return unescaped(text).value_or(std::string(text));
}

}  // namespace otelprof::kineto
