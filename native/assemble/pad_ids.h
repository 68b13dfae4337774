#pragma once

#include <optional>
#include <set>
#include <string_view>

#include "model/step.h"

namespace otelprof {

// An id that repeats at the ends of rows may be ordinary data, such as a category. It counts as padding only
// once an op has named it, as an embedding's `padding_idx` or as a loss's `ignore_index`.
class PadIds {
 public:
  void add(Step& step, const Padding& batch);
  // `inputs` are the op's arguments as they were recorded.
  void learn(Step& step, std::string_view op, std::string_view inputs);

 private:
  std::set<int64_t> known_;
  // The latest batch whose id is unknown. It is seen before the ops that take it.
  std::optional<Padding> unconfirmed_;
};

}  // namespace otelprof
