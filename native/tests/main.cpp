#include <iostream>
#include <utility>
#include <vector>

#include "tests/check.h"

namespace otelprof::testing {
namespace {

auto& tests() {
  static std::vector<std::pair<const char*, void (*)()>> all;
  return all;
}

}  // namespace

bool add_test(const char* name, void (*test)()) {
  tests().emplace_back(name, test);
  return true;
}

}  // namespace otelprof::testing

int main() {
  size_t failed = 0;
  for (const auto& [name, test] : otelprof::testing::tests()) {
    try {
      test();
    } catch (const std::exception& error) {
      std::cout << "FAILED " << name << ", " << error.what() << '\n';
      ++failed;
    }
  }
  std::cout << "native: " << otelprof::testing::tests().size() - failed << " passed, " << failed
            << " failed\n";
  return failed == 0 ? 0 : 1;
}
