// What a device's memory was made of at its highest in one step.
#pragma once

#include <array>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "model/node.h"

namespace otelprof {

// One block of memory, for as long as a step saw it.
struct Lifetime {
  uint64_t bytes = 0;
  OtelprofDevice device{};
  Nanos from = INT64_MIN;
  Nanos until = INT64_MAX;
  Category category = Category::Unknown;
  // It grows with the batch.
  bool scales = false;
  std::shared_ptr<const Callers> callers;
  std::string op;
  std::string module;
  // With its type. It is known once an op has taken the block as a tensor.
  std::string shape;
};

// The blocks of one category that one op of one line has allocated.
struct Holder {
  Category category = Category::Unknown;
  Site site;
  Site library_site;
  std::string op;
  uint64_t bytes = 0;
  uint64_t blocks = 0;
  // Of the largest.
  std::string module;
  std::string shape;
  uint64_t largest = 0;
};

struct MemoryPoint {
  [[nodiscard]] uint64_t total() const;

  // From the step's start.
  Nanos offset = 0;
  std::array<uint64_t, kCategoryLabels.size()> bytes{};
  // The part of those that grows with the batch.
  uint64_t scaling = 0;
};

struct Peak {
  OtelprofDevice device{};
  MemoryPoint top;
  // Whose allocation reached it.
  std::string op;
  std::string module;
  // Largest first. They add up to the peak.
  std::vector<Holder> holders;
  // The highest point in each part of the step.
  std::vector<MemoryPoint> curve;
  // The activations that numbered layers hold at the peak: all of them, and the most that one does.
  uint64_t in_layers = 0;
  uint64_t in_one_layer = 0;
  // These are the step's.
  int64_t number = 0;
  Nanos duration = 0;
  std::string_view phase;
  std::string input_shape;
};

// One for each device.
std::vector<Peak> peaks_of(std::span<const Lifetime> blocks, Nanos start, Nanos end);
// Keeps the higher one for each device. A later one wins a tie.
void keep_highest(std::vector<Peak>& kept, const std::vector<Peak>& more);
// As in `1.2 GiB of activations at model.py:12 in Block.forward`.
std::string describe(const Holder& holder);

}  // namespace otelprof
