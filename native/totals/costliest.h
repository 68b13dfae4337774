#pragma once

#include <algorithm>
#include <functional>
#include <vector>

#include "model/names.h"

namespace otelprof {

// Once a table is full, its cheaper half is summed under `other`.
template <class Value, class Cost>
void keep_costliest(SortedMap<Value>& table, size_t limit, Cost cost) {
  if (table.size() <= limit) {
    return;
  }
  Value& other = table["other"];
  std::vector<typename SortedMap<Value>::iterator> entries;
  for (auto entry = table.begin(); entry != table.end(); ++entry) {
    if (&entry->second != &other) {
      entries.push_back(entry);
    }
  }
  std::ranges::sort(entries, std::greater(), [&](auto entry) { return cost(entry->second); });
  for (; entries.size() > limit / 2; entries.pop_back()) {
    other += entries.back()->second;
    table.erase(entries.back());
  }
}

inline Nanos cost_of(const OpTotal& total) { return total.self + total.device; }

}  // namespace otelprof
