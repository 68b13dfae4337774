#include "sources/kineto/scanner.h"

#include <algorithm>
#include <array>

namespace otelprof::kineto {
namespace {

using namespace std::string_view_literals;

constexpr size_t kLongestKey = 256;

bool ends_word(char c) { return c == ',' || c == '}' || c == ']' || c == '"' || c == '\n' || c == '{'; }

}  // namespace

bool is_event_key(std::string_view key) {
  constexpr std::array kKeys{"ph"sv, "cat"sv,  "name"sv, "pid"sv, "tid"sv, "ts"sv,   "dur"sv,
                             "id"sv, "args"sv, "s"sv,    "bp"sv,  "tts"sv, "cname"sv};
  return std::ranges::find(kKeys, key) != kKeys.end();
}

bool Scanner::has_more(char close) {
  while (peek() == ',') {
    skip();
  }
  if (at_ == text_.size()) {
    return close == 0 ? false : throw Unfinished();
  }
  if (text_[at_] == close) {
    skip();
    return false;
  }
  return true;
}

void Scanner::expect_separator(char close) {
  if (const char next = peek(); next != ',' && next != close && at_ < text_.size()) {
    throw Malformed();
  }
}

std::string_view Scanner::key() {
  if (peek() != '"') {
    throw Malformed();
  }
  const std::string_view name = strict_string();
  if (peek() != ':') {
    at_ < text_.size() ? throw Malformed() : throw Unfinished();
  }
  skip();
  return name;
}

Value Scanner::value(Place place, int depth) {
  const char first = peek();
  const size_t start = at_;
  if (first == '"') {
    return {Value::Type::String,
            lenient_ && place != Place::EventField ? lenient_string(place) : strict_string()};
  }
  if (first == '{' || first == '[') {
    if (depth >= kMaxDepth) {
      throw Unreadable("it nests over " + std::to_string(kMaxDepth) + " levels deep, which no trace does");
    }
    skip();
    if (first == '{') {
      members('}', depth + 1, [](std::string_view, const Value&) {});
    } else {
      elements(']', depth + 1, [](const Value&) {});
    }
    return {first == '{' ? Value::Type::Object : Value::Type::Array,
            text_.substr(start + 1, at_ - start - 2)};
  }
  size_t end = start;
  for (; at_ < text_.size() && !ends_word(text_[at_]); ++at_) {
    end = static_cast<uint8_t>(text_[at_]) > ' ' ? at_ + 1 : end;
  }
  if (at_ == text_.size() && !whole_) {
    throw Unfinished();
  }
  return {Value::Type::Word, text_.substr(start, end - start)};
}

std::string_view Scanner::strict_string() {
  const size_t start = at_ + 1;
  for (size_t quote = text_.find('"', start); quote != std::string_view::npos;
       quote = text_.find('"', quote + 1)) {
    size_t backslashes = 0;
    while (text_[quote - backslashes - 1] == '\\') {
      ++backslashes;
    }
    if (backslashes % 2 == 0) {
      at_ = quote + 1;
      return text_.substr(start, quote - start);
    }
  }
  throw Unfinished();
}

// A name can be a piece of JSON itself, so an end inside its own brackets is only the second choice.
std::string_view Scanner::lenient_string(Place place) {
  const size_t start = at_ + 1;
  std::optional<size_t> end;
  bool has_quotes = false;
  int open_brackets = 0;
  for (size_t at = start;; ++at) {
    const char c = at < text_.size() ? text_[at] : at_end();
    if (at == text_.size() || (end && (c == '\n' || at - *end > 16 * kLongestKey))) {
      break;
    }
    open_brackets += (c == '{' || c == '[' ? 1 : 0) - (c == '}' || c == ']' ? 1 : 0);
    if (c == '"' && could_end_string(at, place)) {
      if (!has_quotes || open_brackets <= 0 || place == Place::EventName) {
        end = at;
        break;
      }
      end = end.value_or(at);
    }
    has_quotes = has_quotes || c == '"';
  }
  if (!end) {
    throw Unfinished();
  }
  at_ = *end + 1;
  return text_.substr(start, *end - start);
}

bool Scanner::could_end_string(size_t quote, Place place) const {
  size_t at = quote;
  char next = next_after(at);
  const bool closes = next == (place == Place::Element ? ']' : '}');
  if (closes) {
    next = next_after(at);
    if (place == Place::EventName && next == ',') {
      return "{]\0"sv.find(next_after(at)) != std::string_view::npos;
    }
    return ",]}\0"sv.find(next) != std::string_view::npos;
  }
  if (next != ',') {
    return at == text_.size();
  }
  while (next == ',') {
    next = next_after(at);
  }
  if (place == Place::Element) {
    return next != '\\';
  }
  return next == '"' ? is_key_at(at, place == Place::EventName) : next == '}' || at == text_.size();
}

bool Scanner::is_key_at(size_t quote, bool of_event) const {
  const std::string_view rest = text_.substr(quote + 1, kLongestKey);
  const size_t size = rest.find('"');
  if (size == std::string_view::npos) {
    return rest.size() < kLongestKey && at_end() == 0;
  }
  size_t at = quote + 1 + size;
  return next_after(at) == ':' && (!of_event || is_event_key(rest.substr(0, size)));
}

}  // namespace otelprof::kineto
