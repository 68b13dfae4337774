#pragma once

#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <unordered_map>

namespace otelprof {

struct StringHash {
  using is_transparent = void;
  size_t operator()(std::string_view text) const { return std::hash<std::string_view>()(text); }
};

template <class Value>
using StringMap = std::unordered_map<std::string, Value, StringHash, std::equal_to<>>;
template <class Value>
using SortedMap = std::map<std::string, Value, std::less<>>;

// Finds or adds the entry for a name. Names past the limit share the entry `other`.
template <class Value>
auto& entry_for(SortedMap<Value>& by_name, std::string_view name, size_t limit = 64) {
  auto found = by_name.find(name);
  if (found == by_name.end()) {
    found = by_name.try_emplace(std::string(by_name.size() < limit ? name : "other")).first;
  }
  return *found;
}

}  // namespace otelprof
