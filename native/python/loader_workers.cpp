#include "python/loader_workers.h"

#include <dlfcn.h>

#include <fstream>
#include <string>

#include "python/interpreter.h"

namespace otelprof::python {
namespace {

// How far Python's static data lies in that process from where it lies in this one.
std::optional<ptrdiff_t> slide_in(pid_t pid) {
  Dl_info python{};
  if (dladdr(&PyCode_Type, &python) == 0) {
    return std::nullopt;
  }
  const auto own_start = reinterpret_cast<uintptr_t>(python.dli_fbase);
  const auto start_of = [](const std::string& line) { return std::strtoull(line.c_str(), nullptr, 16); };
  std::string file;
  std::ifstream own("/proc/self/maps");
  for (std::string line; file.empty() && std::getline(own, line);) {
    file = start_of(line) == own_start ? line.substr(std::min(line.find('/'), line.size())) : "";
  }
  std::ifstream other("/proc/" + std::to_string(pid) + "/maps");
  for (std::string line; !file.empty() && std::getline(other, line);) {
    if (line.ends_with(file)) {
      return static_cast<ptrdiff_t>(start_of(line) - own_start);
    }
  }
  return std::nullopt;
}

// As `ps` shows it. One that has gone counts as a zombie.
char state_letter_of(pid_t pid) {
  std::string line;
  std::getline(std::ifstream("/proc/" + std::to_string(pid) + "/stat"), line);
  const size_t name_end = line.rfind(')');
  return name_end != std::string::npos && name_end + 2 < line.size() ? line[name_end + 2] : 'Z';
}

}  // namespace

void LoaderWorkers::add(pid_t pid, bool is_forked) {
  if (is_forked) {
    put({pid, PyThreadState_Get(), 0, true});
    return;
  }
  // From Python 3.11, the state of the first thread is static.
  const auto [from, to] = Interpreter::bounds_of_gil();
  const std::vector<layout::Thread> threads = layout::list_threads();
  if (const auto first = threads.empty() ? 0 : reinterpret_cast<uintptr_t>(threads.back().state);
      from <= first && first < to) {
    put({pid, threads.back().state, std::nullopt});
  }
}

void LoaderWorkers::put(const Known& worker) {
  constexpr size_t kMaxWorkers = 256;
  const std::scoped_lock lock(mutex_);
  known_.push_back(worker);
  if (known_.size() > kMaxWorkers) {
    known_.pop_front();
  }
}

size_t LoaderWorkers::size() {
  const std::scoped_lock lock(mutex_);
  return known_.size();
}

std::optional<LoaderWorkers::Known> LoaderWorkers::take() {
  const std::scoped_lock lock(mutex_);
  if (known_.empty()) {
    return std::nullopt;
  }
  const Known first = known_.front();
  known_.pop_front();
  return first;
}

std::optional<LoaderWorkers::Worker> LoaderWorkers::next() {
  while (std::optional<Known> worker = take()) {
    if (const char letter = state_letter_of(worker->pid); letter != 'Z') {
      const std::optional<ptrdiff_t> slide = worker->slide ? worker->slide : slide_in(worker->pid);
      put({worker->pid, worker->state, slide, worker->is_forked});
      if (!slide) {
        break;
      }
      return Worker{{worker->pid, *slide},
                    static_cast<const char*>(worker->state) + *slide,
                    letter == 'R',
                    worker->is_forked};
    }
  }
  return std::nullopt;
}

}  // namespace otelprof::python
