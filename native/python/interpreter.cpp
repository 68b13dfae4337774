#include "python/interpreter.h"

#include <dlfcn.h>
#include <link.h>

#include <algorithm>
#include <ranges>

#include "base/utf8.h"
#include "python/layout.h"
#include "python/model_methods.h"

namespace otelprof::python {
namespace {

constexpr size_t kMaxFrames = 256;
constexpr size_t kMaxOtherStacks = 32;
constexpr int kMaxTries = 8;
constexpr size_t kMaxCodes = 16'384;

// Installed packages, and code that Python or torch generates.
constexpr std::array<std::string_view, 5> kLibraryMarks{"/site-packages/", "/dist-packages/", "<frozen ",
                                                        "<eval_with_key>", "/torchinductor_"};

}  // namespace

// The GIL is part of the runtime's one static structure.
std::pair<uintptr_t, uintptr_t> Interpreter::bounds_of_gil() {
  void* runtime = dlsym(RTLD_DEFAULT, "_PyRuntime");
  Dl_info library{};
  void* symbol = nullptr;
  if (runtime == nullptr || dladdr1(runtime, &library, &symbol, RTLD_DL_SYMENT) == 0 || symbol == nullptr) {
    return {};
  }
  const auto start = reinterpret_cast<uintptr_t>(runtime);
  return {start, start + static_cast<const ElfW(Sym)*>(symbol)->st_size};
}

bool Libraries::is_users(std::string_view path) const {
  return std::ranges::none_of(folders, [&](const std::string& folder) { return path.starts_with(folder); }) &&
         std::ranges::none_of(kLibraryMarks, [&](auto mark) { return path.find(mark) != path.npos; });
}

void Interpreter::name_thread(uint64_t thread, std::string name) {
  const std::scoped_lock lock(naming_);
  if (names_.size() < layout::kMaxThreads || names_.contains(thread)) {
    names_[thread] = std::move(name);
  }
}

void Interpreter::set_idle_lines(std::string file, std::vector<int> lines) {
  const std::scoped_lock lock(reading_);
  script_ = std::move(file);
  idle_lines_ = std::move(lines);
}

void Interpreter::add_training_loop(std::string file, int first_line, int last_line) {
  const std::scoped_lock lock(reading_);
  training_loops_.push_back({std::move(file), first_line, last_line});
}

bool Interpreter::is_past_loop(const ThreadStack& stack) const {
  const auto is_in_loop = [&](const PythonFrame& frame) {
    return std::ranges::any_of(training_loops_, [&](const Loop& loop) {
      return loop.first_line <= frame.line && frame.line <= loop.last_line &&
             loop.file == frame.function->file;
    });
  };
  return !training_loops_.empty() && std::ranges::none_of(stack.frames, is_in_loop);
}

std::optional<std::string> Interpreter::name_of(uint64_t thread) {
  const std::scoped_lock lock(naming_);
  const auto found = names_.find(thread);
  return found != names_.end() ? std::optional(found->second) : std::nullopt;
}

const Interpreter::Code* Interpreter::code_at(const void* address) {
  const auto object = layout::read_as<PyCodeObject>(address);
  if (!object || reinterpret_cast<const PyObject&>(*object).ob_type != layout::moved(&PyCode_Type)) {
    return nullptr;
  }
  if (codes_.size() >= kMaxCodes) {
    codes_.clear();
  }
  Code& code = codes_[address];
  const std::array<const void*, 3> members{object->co_filename, object->co_name, object->co_linetable};
  if (code.members != members || code.first_line != object->co_firstlineno) {
    const std::string file = layout::read_text(object->co_filename);
    const bool is_users = libraries_.is_users(file);
    code = {members,
            std::make_shared<PythonFunction>(
                PythonFunction{file, layout::read_text(object->co_name), is_users,
                               is_users && std::ranges::count(layout::read_tuple(object->co_names),
                                                              "backward", layout::read_text) != 0,
                               layout::read_text(layout::qualified_name(*object))}),
            object->co_firstlineno, layout::read_bytes(object->co_linetable)};
  }
  return &code;
}

Interpreter::Walk Interpreter::frames_from(const void* innermost) {
  Walk walk;
  std::vector<const void*> visited;
  for (const void* address = innermost; address != nullptr && visited.size() < kMaxFrames;) {
    const std::optional<layout::Frame> frame = layout::read_frame(address);
    // What is left of a frame that has returned may point back to itself.
    if (!frame || std::ranges::find(visited, address) != visited.end()) {
      walk.is_torn = true;
      break;
    }
    visited.push_back(address);
    const Code* code = frame->is_internal ? nullptr : code_at(frame->code);
    // The interpreter's own code, such as that which follows `__init__`, has no line.
    if (code != nullptr && code->first_line != 0) {
      walk.frames.push_back({code->function,
                             layout::line_at(code->line_table, code->first_line, frame->offset),
                             model_methods::find(frame->code)});
    }
    walk.is_torn = walk.is_torn || frame->lost_caller || (code == nullptr && !frame->is_internal);
    address = frame->caller;
  }
  return walk;
}

// A thread that runs Python code changes its frames while they are read, so a torn read is tried again.
std::vector<PythonFrame> Interpreter::frames_of(const void* thread_state) {
  std::vector<PythonFrame> longest;
  for (int tries = 0; tries < kMaxTries; ++tries) {
    const auto state = layout::read_as<PyThreadState>(thread_state);
    if (!state) {
      break;
    }
    auto [frames, is_torn] = frames_from(layout::innermost_frame(*state));
    // A thread may have no frames, but a torn read can look the same.
    const bool is_frameless = tries > 0 && longest.empty() && !layout::holds_gil(thread_state, *state);
    if (!is_torn && (!frames.empty() || is_frameless)) {
      return frames;
    }
    if (frames.size() > longest.size()) {
      longest = std::move(frames);
    }
  }
  return longest;
}

std::string Interpreter::exception_handled_by(const void* handlers) {
  constexpr size_t kMaxMessageBytes = 300;
  const auto handler = layout::read_as<_PyErr_StackItem>(handlers);
  const auto error = handler && handler->exc_value != Py_None
                         ? layout::read_as<PyBaseExceptionObject>(handler->exc_value)
                         : std::nullopt;
  const auto type =
      error ? layout::read_as<PyTypeObject>(reinterpret_cast<const PyObject&>(*error).ob_type) : std::nullopt;
  std::array<char, 64> name{};
  if (!error || !type || (type->tp_flags & Py_TPFLAGS_BASE_EXC_SUBCLASS) == 0 ||
      !layout::copy(name.data(), type->tp_name, name.size() - 1)) {
    return "";
  }
  const std::vector<const void*> arguments = layout::read_tuple(error->args);
  const std::string message = arguments.empty() ? "?" : layout::read_text(arguments.front());
  ThreadStack raised;
  auto entry = layout::read_as<PyTracebackObject>(error->traceback);
  for (; entry && raised.frames.size() < kMaxFrames;
       entry = layout::read_as<PyTracebackObject>(entry->tb_next)) {
    const std::optional<layout::Frame> frame = layout::read_frame(layout::frame_in(entry->tb_frame));
    const Code* code = frame ? code_at(frame->code) : nullptr;
    if (code == nullptr) {
      break;
    }
    raised.frames.insert(
        raised.frames.begin(),
        {code->function, layout::line_at(code->line_table, code->first_line, entry->tb_lasti)});
  }
  return valid_utf8(name.data()) +
         (message != "?"
              ? ": " + std::string(first_bytes(message.substr(0, message.find('\n')), kMaxMessageBytes))
              : "") +
         (raised.frames.empty() ? "" : ", raised at " + site_of(raised).shown());
}

std::vector<PythonFrame> Interpreter::own_frames() {
  const std::scoped_lock lock(reading_);
  const auto state = layout::read_as<PyThreadState>(PyThreadState_Get());
  return state ? frames_from(layout::innermost_frame(*state)).frames : std::vector<PythonFrame>();
}

WorkerSample Interpreter::read_worker() {
  const std::optional<LoaderWorkers::Worker> worker = layout::is_trusted() ? workers_.next() : std::nullopt;
  if (!worker) {
    return {};
  }
  const std::scoped_lock lock(reading_);
  const layout::Reading reading(worker->process);
  ThreadStack stack{.frames = frames_of(worker->state)};
  // A forked worker still has the frames of its parent's loop below its own.
  const auto fetch = std::ranges::find_if(stack.frames, [](const PythonFrame& frame) {
    return loading_role(frame.function->file, frame.function->name) == LoadingRole::Fetch;
  });
  if (fetch == stack.frames.end()) {
    return {};
  }
  stack.frames.erase(fetch + 1, stack.frames.end());
  const PythonFrame& innermost = stack.frames.front();
  return {site_of(stack), innermost.function->is_users ? Site{} : site_of(innermost), worker->is_running};
}

std::vector<WorkerStack> Interpreter::read_busy_workers() {
  constexpr size_t kMaxWorkerStacks = 16;
  std::vector<WorkerStack> busy;
  for (size_t left = layout::is_trusted() ? workers_.size() : 0; left > 0 && busy.size() < kMaxWorkerStacks;
       --left) {
    const std::optional<LoaderWorkers::Worker> worker = workers_.next();
    // A worker that has gone leaves the queue, so another's turn may come twice.
    if (!worker || std::ranges::find(busy, worker->process.pid, &WorkerStack::pid) != busy.end()) {
      continue;
    }
    const std::scoped_lock lock(reading_);
    const layout::Reading reading(worker->process);
    std::vector<PythonFrame> frames = frames_of(worker->state);
    const auto loop = std::ranges::find_if(
        frames, [](const PythonFrame& frame) { return frame.function->name == "_worker_loop"; });
    if (loop != frames.end() && loop != frames.begin() &&
        !std::prev(loop)->function->file.ends_with("/multiprocessing/queues.py")) {
      frames.erase(loop, frames.end());
      busy.push_back(
          {worker->process.pid, worker->is_running, worker->is_forked, {.frames = std::move(frames)}});
    }
  }
  return busy;
}

std::vector<ThreadStack> Interpreter::read(uint64_t thread, bool others) {
  const std::scoped_lock lock(reading_);
  const uint64_t copies_before = layout::copies_made();
  int left_out = 0;
  std::vector<ThreadStack> stacks{
      {.thread = thread, .name = name_of(thread).value_or(std::to_string(thread))}};
  if (!layout::is_trusted()) {
    return stacks;
  }
  // The oldest come first, so that the limit never leaves out the main thread.
  const std::vector<layout::Thread> threads = layout::list_threads();
  for (const auto& [address, id, holds, handlers, system_id] : threads | std::views::reverse) {
    const bool own = id == thread;
    const std::optional<std::string> name = name_of(id);
    if (!own && !holds && !others && name) {
      continue;
    }
    if (!own && !holds && stacks.size() > kMaxOtherStacks) {
      ++left_out;
      continue;
    }
    ThreadStack stack{id, name.value_or(std::to_string(id)), holds, frames_of(address)};
    if (!stack.frames.empty()) {
      const auto& [function, line, method] = stack.frames.front();
      stack.is_idle = function->file == script_ && function->name == "<module>" &&
                      std::ranges::count(idle_lines_, line) != 0;
      stack.is_past_loop = own && is_past_loop(stack);
      stack.system_thread = system_id;
      stack.is_pythons = name || stack.frames.back().function->name == "_bootstrap";
      stack.handling = own ? exception_handled_by(handlers) : "";
    }
    if (!stack.frames.empty() || (others && holds)) {
      (own ? stacks.front() : stacks.emplace_back()) = std::move(stack);
    }
  }
  stacks.front().threads_left_out = left_out;
  stacks.front().reads = static_cast<int>(layout::copies_made() - copies_before);
  return stacks;
}

}  // namespace otelprof::python
