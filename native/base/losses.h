#pragma once

#include <cstdint>
#include <map>
#include <string_view>
#include <utility>

namespace otelprof {

// Everything that was dropped, by what it was and why. Both labels are literals.
class Losses {
 public:
  using Counts = std::map<std::pair<std::string_view, std::string_view>, uint64_t>;

  void add(std::string_view what, std::string_view reason, uint64_t count = 1) {
    if (count != 0) {
      counts_[{what, reason}] += count;
    }
  }

  void add(const Losses& other) {
    for (const auto& [labels, count] : other.counts_) {
      counts_[labels] += count;
    }
  }

  [[nodiscard]] const Counts& counts() const { return counts_; }

 private:
  Counts counts_;
};

}  // namespace otelprof
