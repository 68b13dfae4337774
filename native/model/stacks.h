// Python's stacks. The bindings read them without the GIL, so a thread that holds it can be sampled too.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "base/site.h"

namespace otelprof {

struct PythonFunction {
  std::string file;
  std::string name;
  // It is in neither the standard library nor an installed package.
  bool is_users = false;
  // So it is most likely the training loop, or its step.
  bool calls_backward = false;
  // With its class, if that is known.
  std::string qualified_name;
};

// A module's method that has called a layer, and whether gradients were on when it last did.
enum class ModelMethod : uint8_t { None, WithGrad, NoGrad };

struct PythonFrame {
  std::shared_ptr<const PythonFunction> function;
  int line = 0;
  ModelMethod method = ModelMethod::None;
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
  // The loop that trains is known, and none of the frames is inside it.
  bool is_past_loop = false;
  // Linux's number for the thread. Python 3.10 does not keep it, so there it is 0.
  uint64_t system_thread = 0;
  // Python started the thread. Autograd's threads are not Python's.
  bool is_pythons = true;
  // The exception for which an `except` or `finally` block is running, and where it was raised.
  std::string handling;
  // Only the first stack has these two: the reads of memory that all the stacks took, and the number of
  // threads that were over the limit.
  int reads = 0;
  int threads_left_out = 0;
};

// Gives that thread's stack first, even if it is empty, and then the others' if they are asked for. The
// thread that holds the GIL, and autograd's, are always given. Only if the others are asked for can one of
// their stacks be empty.
using ReadStacks = std::function<std::vector<ThreadStack>(uint64_t thread, bool others)>;

// Where a `DataLoader`'s worker was, as it made a batch.
struct WorkerSample {
  Site site;
  // The innermost line, if that is a library's.
  Site inner;
  // Otherwise it was blocked, as in a read.
  bool is_running = false;
};

// Reads the next worker in turn. The site is empty if that is not making a batch.
using ReadWorker = std::function<WorkerSample()>;

// A `DataLoader`'s worker that has work in hand.
struct WorkerStack {
  int pid = 0;
  bool is_running = false;
  bool is_forked = false;
  // Without the frames that a forked worker still has of its parent.
  ThreadStack stack;
};

// Leaves out the workers that wait for work.
using ReadBusyWorkers = std::function<std::vector<WorkerStack>()>;

// What a library's function is to a `DataLoader`, if one has called it. `Fetch` is the loader's own call for
// a batch, and a `Stage` is a dataset's method, a transform or the collation.
enum class LoadingRole : uint8_t { None, Stage, Fetch };
LoadingRole loading_role(std::string_view file, std::string_view name);

// The innermost line of the user's own code. Where libraries alone are making a batch, it is the line of the
// innermost stage, because the user's loop has nothing to do with that time.
Site site_of(const ThreadStack& stack);
Site site_of(const PythonFrame& frame);
// Null if there is none.
const PythonFrame* innermost_of_user(const ThreadStack& stack);
// Judges by the path alone. torch.profiler cuts paths short, so packages cannot always be told from the
// user's code.
bool looks_like_users(std::string_view file);

// The same as `site_of`, for a traceback as Python prints it.
Site site_in_traceback(std::string_view text);
// The innermost line that the user's has called in a library other than torch.
Site library_site_in_traceback(std::string_view text);
// Innermost first, because backends cut long attributes at the end.
std::string format_stack(const ThreadStack& stack);
std::string format_stacks(const std::vector<ThreadStack>& stacks);
std::string format_stacks(const std::vector<WorkerStack>& workers);

}  // namespace otelprof
