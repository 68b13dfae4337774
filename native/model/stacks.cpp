#include "model/stacks.h"

#include <algorithm>
#include <ranges>

namespace otelprof {
namespace {

constexpr size_t kMaxFrames = 48;

}  // namespace

std::string site_of(const ThreadStack& stack) {
  if (stack.frames.empty()) {
    return "";
  }
  const auto own = std::ranges::find_if(stack.frames, [](auto& frame) { return frame.function->is_users; });
  const auto& [function, line] = own != stack.frames.end() ? *own : stack.frames.front();
  return function->file.substr(function->file.rfind('/') + 1) + ":" + std::to_string(line) + " in " +
         function->name;
}

std::string format_stack(const ThreadStack& stack) {
  std::string text;
  for (const auto& [function, line] : stack.frames | std::views::take(kMaxFrames)) {
    text +=
        "  File \"" + function->file + "\", line " + std::to_string(line) + ", in " + function->name + "\n";
  }
  return text;
}

std::string format_stacks(const std::vector<ThreadStack>& stacks) {
  std::string text;
  for (const ThreadStack& stack : stacks) {
    text += (text.empty() ? "Thread " + stack.name + ", the step's own" : "\nThread " + stack.name) +
            (stack.holds_gil ? ", which holds the GIL:\n" : ":\n") + format_stack(stack);
  }
  return text;
}

}  // namespace otelprof
