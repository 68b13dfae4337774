// As much of a test framework as these tests need.
#pragma once

#include <sstream>
#include <stdexcept>
#include <type_traits>

namespace otelprof::testing {

bool add_test(const char* name, void (*test)());

template <class T>
auto shown(const T& value) {
  if constexpr (std::is_enum_v<T>) {
    return static_cast<int>(value);
  } else {
    return value;
  }
}

template <class Actual, class Expected>
void check_equal(const Actual& actual, const Expected& expected, const char* text, int line) {
  if (!(actual == expected)) {
    std::ostringstream message;
    message << "line " << line << ": " << text << " is " << shown(actual) << ", not " << shown(expected);
    throw std::logic_error(message.str());
  }
}

}  // namespace otelprof::testing

#define TEST(name)                                                      \
  void name();                                                          \
  const bool name##_added = ::otelprof::testing::add_test(#name, name); \
  void name()

#define CHECK_EQ(actual, expected) ::otelprof::testing::check_equal(actual, expected, #actual, __LINE__)
#define CHECK(condition) CHECK_EQ(static_cast<bool>(condition), true)
