// Writes JSON. All text given to it is valid UTF-8.
#pragma once

#include <array>
#include <charconv>
#include <concepts>
#include <string>
#include <string_view>
#include <utility>

namespace otelprof {

void append_json_string(std::string& out, std::string_view text);
void append_hex(std::string& out, std::string_view bytes);

template <class Number>
void append_number(std::string& out, Number value) {
  std::array<char, 32> digits{};
  out.append(digits.data(), std::to_chars(digits.begin(), digits.end(), value).ptr);
}

// Text that is JSON already.
struct RawJson {
  std::string_view text;
};

// A value is text, a bool, a finite number, a range of values, or a type that has a `write(Json&, value)`.
class Json {
 public:
  // Takes each key and then its value.
  template <class... Members>
  void object(const Members&... members) {
    enclose('{', '}', [&] { (value_after_key(members), ...); });
  }

  // Leaves out each member that is 0, false, empty or null. An optional that has a value is always written.
  template <class... Members>
  void sparse_object(const Members&... members) {
    enclose('{', '}', [&] { members_unless_default(members...); });
  }

  template <class... Elements>
  void array(const Elements&... elements) {
    enclose('[', ']', [&] { (value(elements), ...); });
  }

  template <class T>
  void value(const T& given) {
    // A literal needs no escapes, and most text is keys.
    if constexpr (std::is_array_v<T>) {
      (separated() += '"').append(given, sizeof given - 1) += '"';
    } else if constexpr (std::convertible_to<T, std::string_view>) {
      append_json_string(separated(), given);
    } else if constexpr (std::same_as<T, RawJson>) {
      separated() += given.text;
    } else if constexpr (std::same_as<T, bool>) {
      separated() += given ? "true" : "false";
    } else if constexpr (std::is_arithmetic_v<T>) {
      append_number(separated(), given);
    } else if constexpr (requires { write(*this, given); }) {
      write(*this, given);
    } else if constexpr (requires { given.has_value(); }) {
      given ? value(*given) : (void)(separated() += "null");
    } else if constexpr (requires { std::string_view(given.begin()->first); }) {
      enclose('{', '}', [&] {
        for (const auto& [key, each] : given) {
          value_after_key(key);
          value_after_key(each);
        }
      });
    } else {
      enclose('[', ']', [&] {
        for (const auto& each : given) {
          value(each);
        }
      });
    }
  }

  std::string take() { return std::move(out_); }

 private:
  std::string& separated() {
    const bool first = out_.empty() || out_.back() == '{' || out_.back() == '[' || out_.back() == ':';
    return first ? out_ : out_ += ',';
  }

  // Keys and values alternate, so what does not follow a colon is a key.
  template <class T>
  void value_after_key(const T& given) {
    const bool is_key = out_.back() != ':';
    value(given);
    out_ += is_key ? ":" : "";
  }

  template <class T>
  static bool is_default(const T& given) {
    if constexpr (requires { given.empty(); }) {
      return given.empty();
    } else {
      return !given;
    }
  }

  template <class Key, class T, class... Rest>
  void members_unless_default(const Key& key, const T& given, const Rest&... rest) {
    if (!is_default(given)) {
      value_after_key(key);
      value_after_key(given);
    }
    if constexpr (sizeof...(rest) != 0) {
      members_unless_default(rest...);
    }
  }

  template <class Body>
  void enclose(char open, char close, Body body) {
    separated() += open;
    body();
    out_ += close;
  }

  std::string out_;
};

template <class... Members>
std::string json_object(const Members&... members) {
  Json out;
  out.object(members...);
  return out.take();
}

template <class... Members>
std::string sparse_json_object(const Members&... members) {
  Json out;
  out.sparse_object(members...);
  return out.take();
}

}  // namespace otelprof
