#pragma once

#include <compare>
#include <cstdint>
#include <string>

namespace otelprof {

class Json;

// A line of Python code. The default value stands for no site.
struct Site {
  [[nodiscard]] bool empty() const { return file.empty() && function.empty(); }
  // As in `model.py:12 in Block.forward`: without the folders, and without the functions around a nested one.
  [[nodiscard]] std::string shown() const;
  // The same without the line, as in `model.py in Block.forward`.
  [[nodiscard]] std::string shown_function() const;
  // Tells sites apart in a table whose keys are text.
  [[nodiscard]] std::string key() const;

  auto operator<=>(const Site&) const = default;

  // The whole path.
  std::string file;
  int32_t line = 0;
  // With its class, if that is known.
  std::string function;
};

// Writes `[file, line, function]`, or null for no site.
void write(Json& out, const Site& site);

}  // namespace otelprof
