#include "model/stacks.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <ranges>

namespace otelprof {
namespace {

constexpr size_t kMaxFrames = 48;

// Outermost first.
std::vector<Site> sites_in_traceback(std::string_view text) {
  constexpr std::string_view kFile = "\n  File \"";
  constexpr std::string_view kLine = "\", line ";
  constexpr std::string_view kIn = ", in ";
  std::vector<Site> sites;
  for (size_t at = text.find(kFile); at != std::string_view::npos; at = text.find(kFile, at + 1)) {
    const std::string_view rest = text.substr(at + kFile.size());
    const std::string_view entry = rest.substr(0, rest.find('\n'));
    const size_t line = entry.rfind(kLine);
    if (const size_t in = entry.find(kIn, line); in != std::string_view::npos) {
      sites.push_back({.file = std::string(entry.substr(0, line)),
                       .function = std::string(entry.substr(in + kIn.size()))});
      std::from_chars(&entry[line + kLine.size()], &entry[in], sites.back().line);
    }
  }
  return sites;
}

}  // namespace

const PythonFrame* innermost_of_user(const ThreadStack& stack) {
  const auto own = std::ranges::find_if(stack.frames, [](auto& frame) { return frame.function->is_users; });
  return own != stack.frames.end() ? &*own : nullptr;
}

Site site_of(const PythonFrame& frame) {
  const auto& [function, line, method] = frame;
  return {function->file, line, function->qualified_name.empty() ? function->name : function->qualified_name};
}

LoadingRole loading_role(std::string_view file, std::string_view name) {
  constexpr std::array<std::string_view, 7> kStages{
      "__getitem__", "__getitems__", "__iter__", "transform", "__call__", "forward", "default_collate"};
  if (name == "fetch" && file.ends_with("/data/_utils/fetch.py")) {
    return LoadingRole::Fetch;
  }
  return std::ranges::find(kStages, name) != kStages.end() ? LoadingRole::Stage : LoadingRole::None;
}

Site site_of(const ThreadStack& stack) {
  const PythonFrame* stage = nullptr;
  for (const PythonFrame& frame : stack.frames) {
    if (frame.function->is_users) {
      return site_of(frame);
    }
    const LoadingRole role = loading_role(frame.function->file, frame.function->name);
    if (role == LoadingRole::Fetch) {
      return site_of(stage != nullptr ? *stage : frame);
    }
    if (role == LoadingRole::Stage && stage == nullptr) {
      stage = &frame;
    }
  }
  return stack.frames.empty() ? Site{} : site_of(stack.frames.front());
}

bool looks_like_users(std::string_view file) {
  const auto has = [&](const char* mark) { return file.find(mark) != std::string_view::npos; };
  return !file.starts_with("torch/") && !has("-packages/") && !has("/lib/python3") && !has("<frozen ") &&
         !has("/otelprof/");
}

Site site_in_traceback(std::string_view text) {
  const std::vector<Site> sites = sites_in_traceback(text);
  const auto own = std::find_if(sites.rbegin(), sites.rend(),
                                [](const Site& site) { return looks_like_users(site.file); });
  return own != sites.rend() ? *own : Site{};
}

Site library_site_in_traceback(std::string_view text) {
  Site library;
  for (Site& site : sites_in_traceback(text)) {
    const auto has = [&](const char* part) { return site.file.find(part) != std::string::npos; };
    if (looks_like_users(site.file)) {
      library = {};
    } else if (has("-packages/") && !has("-packages/torch/") && !has("/otelprof/")) {
      library = std::move(site);
    }
  }
  return library;
}

std::string format_stack(const ThreadStack& stack) {
  std::string text;
  for (const auto& [function, line, method] : stack.frames | std::views::take(kMaxFrames)) {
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
  if (const int left_out = stacks.empty() ? 0 : stacks.front().threads_left_out; left_out != 0) {
    text += "\nNewer threads that are left out: " + std::to_string(left_out) + "\n";
  }
  return text;
}

std::string format_stacks(const std::vector<WorkerStack>& workers) {
  std::string text;
  for (const WorkerStack& worker : workers) {
    text += "\nThe DataLoader's worker with pid " + std::to_string(worker.pid) +
            (worker.is_running ? ", which is running:\n" : ", which is blocked:\n") +
            format_stack(worker.stack);
  }
  return text;
}

}  // namespace otelprof
