// Reads JSON as torch writes it, which is not always JSON: it does not escape names, and has left values
// out, or written `inf`. Nothing is copied until a string is asked for.
#pragma once

#include <cstdint>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>

#include "base/time.h"

namespace otelprof::kineto {

// The text cannot be read this way, or it ends too soon to tell.
struct Malformed : std::exception {};
struct Unfinished : std::exception {};

// The file as a whole cannot be used. The message is for the user.
struct Unreadable : std::runtime_error {
  using std::runtime_error::runtime_error;
};

struct Value {
  // A word is anything unquoted: a number, `true`, `null`, `nan`, or nothing at all.
  enum class Type : uint8_t { Word, String, Array, Object };

  [[nodiscard]] bool is_null() const { return type == Type::Word && (text.empty() || text == "null"); }
  // These take numbers in quotes too.
  [[nodiscard]] std::optional<int64_t> integer() const;
  [[nodiscard]] std::optional<double> real() const;
  // Exact, which a double is not for a Unix time.
  [[nodiscard]] std::optional<Nanos> microseconds() const;
  // A string's characters, or any other value as it was written.
  [[nodiscard]] std::string characters() const;

  Type type = Type::Word;
  // Without its quotes or brackets.
  std::string_view text;
};

class Scanner {
 public:
  static constexpr int kMaxDepth = 100;
  // Where a value stands says what may follow it.
  enum class Place : uint8_t { Element, Member, EventName, EventField };

  // A lenient scanner ends a string only at a quote that the rest of the text agrees with. A text that is
  // not `whole` may go on, so nothing is concluded from its end.
  Scanner(std::string_view text, bool lenient, bool whole) : text_(text), lenient_(lenient), whole_(whole) {}

  // The next character that is not space, or 0 at the end of a whole text.
  char peek() { return (at_ = past_space(at_)) < text_.size() ? text_[at_] : at_end(); }
  void skip() { ++at_; }
  [[nodiscard]] size_t position() const { return at_; }

  // Reads `"key":`.
  std::string_view key();
  Value value(Place place, int depth = 0);

  // Both start after the opening bracket, and stop after the closing one. With a `close` of 0 they take a
  // `Value`'s text, or a fragment with no brackets. An event's own members are at depth 0.
  template <class Visit>
  void members(char close, int depth, Visit visit) {
    while (has_more(close)) {
      const std::string_view name = key();
      const Place in_event = name == "name" ? Place::EventName : Place::EventField;
      visit(name, value(depth == 0 ? in_event : Place::Member, depth));
      expect_separator(close);
    }
  }

  template <class Visit>
  void elements(char close, int depth, Visit visit) {
    while (has_more(close)) {
      visit(value(Place::Element, depth));
      expect_separator(close);
    }
  }

 private:
  [[nodiscard]] size_t past_space(size_t at) const {
    while (at < text_.size() && static_cast<uint8_t>(text_[at]) <= ' ') {
      ++at;
    }
    return at;
  }
  [[nodiscard]] char at_end() const { return whole_ ? '\0' : throw Unfinished(); }
  [[nodiscard]] char next_after(size_t& at) const {
    return (at = past_space(at + 1)) < text_.size() ? text_[at] : at_end();
  }

  bool has_more(char close);
  void expect_separator(char close);
  std::string_view strict_string();
  std::string_view lenient_string(Place place);
  [[nodiscard]] bool could_end_string(size_t quote, Place place) const;
  [[nodiscard]] bool is_key_at(size_t quote, bool of_event) const;

  std::string_view text_;
  size_t at_ = 0;
  bool lenient_;
  bool whole_;
};

// Whether a trace event can have this key.
bool is_event_key(std::string_view key);

}  // namespace otelprof::kineto
