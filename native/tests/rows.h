// Reads the JSON of rows, as far as the tests need to.
#pragma once

#include <sstream>
#include <string>
#include <vector>

namespace otelprof::testing {

inline std::vector<std::string> lines_in(const std::string& text) {
  std::vector<std::string> lines;
  std::istringstream stream(text);
  for (std::string line; std::getline(stream, line);) {
    lines.push_back(line);
  }
  return lines;
}

inline bool has_text(const std::string& row, const std::string& text) {
  return row.find(text) != std::string::npos;
}

// What follows the key, or nothing if the key is left out.
inline std::string after_key(const std::string& row, const std::string& key) {
  const size_t at = row.find('"' + key + "\":");
  return at != std::string::npos ? row.substr(at + key.size() + 3) : "";
}

inline int64_t number_in(const std::string& row, const std::string& key) {
  const std::string rest = after_key(row, key);
  return rest.empty() ? 0 : std::stoll(rest);
}

inline int64_t number_in(const std::string& row, const std::string& table, const std::string& key) {
  const std::string rest = after_key(row, table);
  return number_in(rest.substr(0, rest.find('}')), key);
}

// The calls and the time of a range or a kernel.
inline std::pair<int64_t, int64_t> pair_in(const std::string& row, const std::string& key) {
  const std::string rest = after_key(row, key);
  if (rest.empty()) {
    return {};
  }
  return {std::stoll(rest.substr(1)), std::stoll(rest.substr(rest.find(',') + 1))};
}

}  // namespace otelprof::testing
