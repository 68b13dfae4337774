// Reads CPython's structures without the GIL, in each version's layout. Reads of other threads go through the
// kernel, so a pointer that has gone stale gives an error and not a crash.
#pragma once

#include <Python.h>

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace otelprof::python::layout {

constexpr size_t kMaxThreads = 4096;

struct Frame {
  const void* caller = nullptr;
  const void* code = nullptr;
  // The current instruction, in bytes from the code's first.
  ptrdiff_t offset = 0;
  // A generator forgets its caller when it yields or returns.
  bool lost_caller = false;
  // The interpreter adds some frames for its own use. They have no code.
  bool is_internal = false;
};

// With its class, from Python 3.11 on.
inline PyObject* qualified_name(const PyCodeObject& code) {
#if PY_VERSION_HEX >= 0x030B0000
  return code.co_qualname;
#else
  return code.co_name;
#endif
}

struct Thread {
  const void* state = nullptr;
  uint64_t id = 0;
  bool holds_gil = false;
  const void* exception_handlers = nullptr;
  // See `ThreadStack::system_thread`.
  uint64_t system_id = 0;
};

// The layout is private, so `hooks/threads.py` checks it at each start. Until it has passed, it is used for
// nothing else.
void trust(bool is_right);
bool is_trusted();

// The next three functions read the calling thread's own frames directly, so the layout must be trusted.
const void* own_innermost_frame();
Frame own_frame(const void* address);
// Borrowed, or null. The frame's code must have an argument.
PyObject* own_first_local(const void* address);
// Changes how much deeper the calling thread may recurse. False if it has not.
bool add_recursion_levels(int levels);

// Another process of the same Python, in which the static data lies `slide` bytes further on.
struct Process {
  pid_t pid = 0;
  ptrdiff_t slide = 0;
};

// While one of these lives, the calling thread reads that process.
class Reading {
 public:
  explicit Reading(Process process);
  ~Reading();
  Reading(const Reading&) = delete;
  Reading& operator=(const Reading&) = delete;
};

// Where a static object lies in the process that is being read.
const void* moved(const void* address);

bool copy(void* to, const void* from, size_t size);
// How many copies the calling thread has made.
uint64_t copies_made();

template <class T>
std::optional<T> read_as(const void* address) {
  T value;
  return address != nullptr && copy(&value, address, sizeof value) ? std::optional(value) : std::nullopt;
}

// "?" if it is no string.
std::string read_text(const void* address);
std::string read_bytes(const void* address);
// The first items of a tuple.
std::vector<const void*> read_tuple(const void* address);

std::optional<Frame> read_frame(const void* address);
const void* frame_in(const void* frame_object);
// `line` is the code's first line, and `offset` is as in `Frame`.
int line_at(std::string_view table, int line, ptrdiff_t offset);

// Newest first.
std::vector<Thread> list_threads();
const void* innermost_frame(const PyThreadState& state);
bool holds_gil(const void* address, const PyThreadState& state);

}  // namespace otelprof::python::layout
