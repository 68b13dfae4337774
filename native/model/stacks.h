// Python's stacks. The bindings read them without the GIL, so a thread that holds it can be sampled too.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

namespace otelprof {

struct PythonFunction {
  std::string file;
  std::string name;
  // It is in neither the standard library nor an installed package.
  bool is_users = false;
};

struct PythonFrame {
  std::shared_ptr<const PythonFunction> function;
  int line = 0;
};

struct ThreadStack {
  // As `threading.get_ident` gives it.
  uint64_t thread = 0;
  std::string name;
  bool holds_gil = false;
  // Innermost first.
  std::vector<PythonFrame> frames;
  // It is in the top level of the script that called `otelprof.start`, and outside its loops.
  bool is_idle = false;
};

// Gives that thread's stack first, even if it is empty, and then the others' if they are asked for.
using ReadStacks = std::function<std::vector<ThreadStack>(uint64_t thread, bool others)>;

// The innermost line of the user's own code, as `train.py:12 in main`.
std::string site_of(const ThreadStack& stack);
// Innermost first, because backends cut long attributes at the end.
std::string format_stack(const ThreadStack& stack);
std::string format_stacks(const std::vector<ThreadStack>& stacks);

}  // namespace otelprof
