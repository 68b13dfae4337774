// Reads the stacks of this process's Python threads without the GIL, as py-spy does from outside.
#pragma once

#include <array>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "model/stacks.h"
#include "python/loader_workers.h"

namespace otelprof::python {

// The folders whose files are not the user's own.
struct Libraries {
  [[nodiscard]] bool is_users(std::string_view path) const;

  std::vector<std::string> folders;
};

// Any thread may call in.
class Interpreter {
 public:
  explicit Interpreter(std::vector<std::string> libraries) : libraries_{std::move(libraries)} {}

  // The addresses between which the GIL lies, or two zeros.
  static std::pair<uintptr_t, uintptr_t> bounds_of_gil();

  [[nodiscard]] const Libraries& libraries() const { return libraries_; }
  void name_thread(uint64_t thread, std::string name);
  // See `ThreadStack::is_idle`. `lines` are those outside the script's loops.
  void set_idle_lines(std::string file, std::vector<int> lines);
  // See `ThreadStack::is_past_loop`. These lines of the file are a loop around an optimizer's step.
  void add_training_loop(std::string file, int first_line, int last_line);
  // See `ReadStacks`. There are no frames unless the layout is trusted.
  std::vector<ThreadStack> read(uint64_t thread, bool others);
  void add_worker(pid_t pid, bool is_forked) { workers_.add(pid, is_forked); }
  // See `ReadWorker`.
  WorkerSample read_worker();
  // See `ReadBusyWorkers`.
  std::vector<WorkerStack> read_busy_workers();
  // The calling thread's, for the check of the layout.
  std::vector<PythonFrame> own_frames();

 private:
  struct Code {
    // A new code object may have the address of an old one, but hardly its members' too.
    std::array<const void*, 3> members{};
    std::shared_ptr<const PythonFunction> function;
    int first_line = 0;
    std::string line_table;
  };

  struct Loop {
    std::string file;
    int first_line = 0;
    int last_line = 0;
  };

  struct Walk {
    std::vector<PythonFrame> frames;
    // The stack changed while it was read, so frames are missing.
    bool is_torn = false;
  };

  const Code* code_at(const void* address);
  Walk frames_from(const void* innermost);
  std::vector<PythonFrame> frames_of(const void* thread_state);
  [[nodiscard]] bool is_past_loop(const ThreadStack& stack) const;
  std::string exception_handled_by(const void* handlers);
  // Empty for a thread that Python did not start.
  std::optional<std::string> name_of(uint64_t thread);

  const Libraries libraries_;
  LoaderWorkers workers_;
  std::mutex reading_;
  std::unordered_map<const void*, Code> codes_;
  std::string script_;
  std::vector<int> idle_lines_;
  std::vector<Loop> training_loops_;
  // The job's threads take this one, so it is never held for long.
  std::mutex naming_;
  std::map<uint64_t, std::string> names_;
};

}  // namespace otelprof::python
