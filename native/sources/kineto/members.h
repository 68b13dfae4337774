// The steps of an object or array that has been kept as text. Each is read strictly, and then leniently.
#pragma once

#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include "sources/kineto/scanner.h"

namespace otelprof::kineto {

// Calls `visit(key, value)` for an activity's metadata. False if it could not all be read.
template <class Visit>
bool for_each_member(std::string_view metadata, Visit visit) {
  // Nothing is visited until a reading has held to the end.
  std::vector<std::pair<std::string_view, Value>> members;
  members.reserve(16);
  bool whole = false;
  for (const bool lenient : {false, true}) {
    members.clear();
    try {
      Scanner(metadata, lenient, true).members(0, 1, [&](auto key, auto value) {
        members.emplace_back(key, value);
      });
      whole = true;
      break;
    } catch (const std::exception&) {
      continue;
    }
  }
  for (const auto& [key, value] : members) {
    visit(key, value);
  }
  return whole;
}

// The elements of an array. Empty if it is none, or cannot be read.
inline std::optional<std::vector<Value>> elements_of(const Value& array) {
  for (const bool lenient : {false, true}) {
    try {
      std::vector<Value> elements;
      if (array.type == Value::Type::Array) {
        Scanner(array.text, lenient, true).elements(0, 1, [&](const Value& each) {
          elements.push_back(each);
        });
        return elements;
      }
    } catch (const std::exception&) {
      continue;
    }
  }
  return std::nullopt;
}

}  // namespace otelprof::kineto
