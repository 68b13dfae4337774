#include "python/interpreter.h"

#include <Python.h>
#include <dlfcn.h>
#include <frameobject.h>
#include <link.h>
#include <sys/uio.h>
#include <unistd.h>

// The layout of frames is private from Python 3.11. `hooks/threads.py` checks at each start that it reads
// true.
#define Py_BUILD_CORE
#if PY_VERSION_HEX >= 0x030E0000
#include <internal/pycore_interpframe_structs.h>
#elif PY_VERSION_HEX >= 0x030B0000
#include <internal/pycore_frame.h>
#endif

#include <algorithm>
#include <cstring>
#include <optional>

#include "base/utf8.h"

namespace otelprof::python {
namespace {

constexpr size_t kMaxFrames = 256;
constexpr size_t kMaxThreads = 4096;
constexpr size_t kMaxOtherStacks = 32;
constexpr size_t kMaxCodes = 16'384;
constexpr Py_ssize_t kMaxCharacters = 1024;
constexpr Py_ssize_t kMaxLineTable = 1U << 20U;

// Installed packages, and code that Python or torch generates.
constexpr std::array<std::string_view, 5> kLibraryMarks{"/site-packages/", "/dist-packages/", "<frozen ",
                                                        "<eval_with_key>", "/torchinductor_"};

constinit thread_local int reads = 0;

bool copy(void* to, const void* from, size_t size) {
  ++reads;
  const iovec local{to, size};
  const iovec remote{const_cast<void*>(from), size};
  return process_vm_readv(getpid(), &local, 1, &remote, 1, 0) == static_cast<ssize_t>(size);
}

template <class T>
std::optional<T> read_as(const void* address) {
  T value;
  return address != nullptr && copy(&value, address, sizeof value) ? std::optional(value) : std::nullopt;
}

const void* after(const void* address, size_t bytes) { return static_cast<const char*>(address) + bytes; }

std::string read_text(const void* address) {
  const auto header = read_as<PyASCIIObject>(address);
  if (!header || header->ob_base.ob_type != &PyUnicode_Type || header->state.compact == 0) {
    return "?";
  }
  const size_t width = std::clamp<size_t>(header->state.kind, 1, 4);
  std::string raw(width * std::clamp<Py_ssize_t>(header->length, 0, kMaxCharacters), '\0');
  copy(raw.data(),
       after(address, header->state.ascii != 0 ? sizeof(PyASCIIObject) : sizeof(PyCompactUnicodeObject)),
       raw.size());
  std::string text;
  for (size_t at = 0; at < raw.size(); at += width) {
    uint32_t point = 0;
    std::memcpy(&point, &raw[at], width);
    append_code_point(text, point);
  }
  return valid_utf8(text);
}

std::string read_bytes(const void* address) {
  const auto header = read_as<PyVarObject>(address);
  std::string bytes(header ? std::clamp<Py_ssize_t>(header->ob_size, 0, kMaxLineTable) : 0, '\0');
  return copy(bytes.data(), after(address, offsetof(PyBytesObject, ob_sval)), bytes.size()) ? bytes : "";
}

// The first items of a tuple.
std::vector<const void*> read_tuple(const void* address) {
  constexpr Py_ssize_t kMaxItems = 256;
  const auto header = read_as<PyVarObject>(address);
  std::vector<const void*> items(header && header->ob_base.ob_type == &PyTuple_Type
                                     ? std::clamp<Py_ssize_t>(header->ob_size, 0, kMaxItems)
                                     : 0);
  items.resize(copy(static_cast<void*>(items.data()), after(address, offsetof(PyTupleObject, ob_item)),
                    items.size() * sizeof(void*))
                   ? items.size()
                   : 0);
  return items;
}

struct Frame {
  const void* caller = nullptr;
  // Null in the frames that the interpreter adds for its own use.
  const void* code = nullptr;
  // The current instruction, in bytes from the code's first.
  ptrdiff_t offset = 0;
};

#if PY_VERSION_HEX >= 0x030B0000

std::optional<Frame> read_frame(const void* address) {
  const auto frame = read_as<_PyInterpreterFrame>(address);
  if (!frame) {
    return std::nullopt;
  }
#if PY_VERSION_HEX >= 0x030E0000
  const auto* code = reinterpret_cast<const void*>(frame->f_executable.bits & ~uintptr_t{3});
  const void* instruction = frame->instr_ptr;
#elif PY_VERSION_HEX >= 0x030D0000
  const void* code = frame->f_executable;
  const void* instruction = frame->instr_ptr;
#else
  const void* code = frame->f_code;
  const void* instruction = frame->prev_instr;
#endif
  const void* first = after(code, offsetof(PyCodeObject, co_code_adaptive));
  return Frame{frame->previous, frame->owner > FRAME_OWNED_BY_FRAME_OBJECT ? nullptr : code,
               static_cast<const char*>(instruction) - static_cast<const char*>(first)};
}

int signed_varint(std::string_view bytes) {
  uint32_t value = 0;
  for (size_t at = 0; at < std::min<size_t>(bytes.size(), 5); ++at) {
    const auto byte = static_cast<uint8_t>(bytes[at]);
    value |= (byte & 63U) << (6 * at);
    if ((byte & 64U) == 0) {
      break;
    }
  }
  return static_cast<int>(value >> 1U) * ((value & 1U) != 0 ? -1 : 1);
}

// Only an entry's first byte has its top bit set. It holds the entry's form, and its instructions less one.
int line_at(std::string_view table, int line, ptrdiff_t offset) {
  for (size_t at = 0; at < table.size() && offset >= 0; ++at) {
    if (const auto first = static_cast<uint8_t>(table[at]); first >= 0x80) {
      const int form = (first / 8) % 16;
      if (form == PY_CODE_LOCATION_INFO_NO_COLUMNS || form == PY_CODE_LOCATION_INFO_LONG) {
        line += signed_varint(table.substr(at + 1));
      } else if (form >= PY_CODE_LOCATION_INFO_ONE_LINE0 && form <= PY_CODE_LOCATION_INFO_ONE_LINE2) {
        line += form - PY_CODE_LOCATION_INFO_ONE_LINE0;
      }
      offset -= 2 * ptrdiff_t{(first % 8) + 1};
    }
  }
  return line;
}

#else

std::optional<Frame> read_frame(const void* address) {
  const auto frame = read_as<PyFrameObject>(address);
  return frame ? std::optional(Frame{frame->f_back, frame->f_code, 2 * ptrdiff_t{frame->f_lasti}})
               : std::nullopt;
}

// Each entry is a length in bytes, and then a change of line, or -128 for none.
int line_at(std::string_view table, int line, ptrdiff_t offset) {
  for (size_t at = 0; at + 1 < table.size() && offset >= 0; at += 2) {
    const auto change = static_cast<int8_t>(table[at + 1]);
    line += change != INT8_MIN ? change : 0;
    offset -= static_cast<uint8_t>(table[at]);
  }
  return line;
}

#endif

const void* frame_in(const void* frame_object) {
#if PY_VERSION_HEX >= 0x030B0000
  return read_as<PyFrameObject>(frame_object).value_or(PyFrameObject{}).f_frame;
#else
  return frame_object;
#endif
}

const void* innermost_frame(const PyThreadState& state) {
#if PY_VERSION_HEX >= 0x030D0000
  return state.current_frame;
#elif PY_VERSION_HEX >= 0x030B0000
  return read_as<_PyCFrame>(state.cframe).value_or(_PyCFrame{}).current_frame;
#else
  return state.frame;
#endif
}

bool holds_gil([[maybe_unused]] const void* address, [[maybe_unused]] const PyThreadState& state) {
#if PY_VERSION_HEX >= 0x030C0000
  return state._status.active != 0;
#else
  // Before 3.12 there is one current thread for the whole process.
  return _PyThreadState_UncheckedGet() == address;
#endif
}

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

bool Interpreter::is_users(std::string_view path) const {
  return std::ranges::none_of(libraries_,
                              [&](const std::string& folder) { return path.starts_with(folder); }) &&
         std::ranges::none_of(kLibraryMarks, [&](auto mark) { return path.find(mark) != path.npos; });
}

void Interpreter::name_thread(uint64_t thread, std::string name) {
  const std::scoped_lock lock(naming_);
  if (names_.size() < kMaxThreads || names_.contains(thread)) {
    names_[thread] = std::move(name);
  }
}

void Interpreter::set_idle_lines(std::string file, std::vector<int> lines) {
  const std::scoped_lock lock(reading_);
  script_ = std::move(file);
  idle_lines_ = std::move(lines);
}

std::optional<std::string> Interpreter::name_of(uint64_t thread) {
  const std::scoped_lock lock(naming_);
  const auto found = names_.find(thread);
  return found != names_.end() ? std::optional(found->second) : std::nullopt;
}

const Interpreter::Code* Interpreter::code_at(const void* address) {
  const auto object = read_as<PyCodeObject>(address);
  if (!object || reinterpret_cast<const PyObject&>(*object).ob_type != &PyCode_Type) {
    return nullptr;
  }
  if (codes_.size() >= kMaxCodes) {
    codes_.clear();
  }
  Code& code = codes_[address];
  const std::array<const void*, 3> members{object->co_filename, object->co_name, object->co_linetable};
  if (code.members != members || code.first_line != object->co_firstlineno) {
    const std::string file = read_text(object->co_filename);
    code = {
        members,
        std::make_shared<PythonFunction>(PythonFunction{
            file, read_text(object->co_name), is_users(file),
            is_users(file) && std::ranges::count(read_tuple(object->co_names), "backward", read_text) != 0}),
        object->co_firstlineno, read_bytes(object->co_linetable)};
  }
  // The interpreter's own code, such as that which follows `__init__`, has no line.
  return code.first_line != 0 ? &code : nullptr;
}

std::vector<PythonFrame> Interpreter::frames_from(const void* innermost) {
  std::vector<PythonFrame> frames;
  std::optional<Frame> frame = read_frame(innermost);
  for (size_t depth = 0; frame && depth < kMaxFrames; ++depth, frame = read_frame(frame->caller)) {
    if (const Code* code = code_at(frame->code)) {
      frames.push_back({code->function, line_at(code->line_table, code->first_line, frame->offset)});
    }
  }
  return frames;
}

std::string Interpreter::exception_handled_by(const void* handlers) {
  constexpr size_t kMaxMessageBytes = 300;
  const auto handler = read_as<_PyErr_StackItem>(handlers);
  const auto error = handler && handler->exc_value != Py_None
                         ? read_as<PyBaseExceptionObject>(handler->exc_value)
                         : std::nullopt;
  const auto type =
      error ? read_as<PyTypeObject>(reinterpret_cast<const PyObject&>(*error).ob_type) : std::nullopt;
  std::array<char, 64> name{};
  if (!error || !type || (type->tp_flags & Py_TPFLAGS_BASE_EXC_SUBCLASS) == 0 ||
      !copy(name.data(), type->tp_name, name.size() - 1)) {
    return "";
  }
  const std::vector<const void*> arguments = read_tuple(error->args);
  const std::string message = arguments.empty() ? "?" : read_text(arguments.front());
  ThreadStack raised;
  auto entry = read_as<PyTracebackObject>(error->traceback);
  for (; entry && raised.frames.size() < kMaxFrames; entry = read_as<PyTracebackObject>(entry->tb_next)) {
    const std::optional<Frame> frame = read_frame(frame_in(entry->tb_frame));
    const Code* code = frame ? code_at(frame->code) : nullptr;
    if (code == nullptr) {
      break;
    }
    raised.frames.insert(raised.frames.begin(),
                         {code->function, line_at(code->line_table, code->first_line, entry->tb_lasti)});
  }
  return valid_utf8(name.data()) +
         (message != "?"
              ? ": " + std::string(first_bytes(message.substr(0, message.find('\n')), kMaxMessageBytes))
              : "") +
         (raised.frames.empty() ? "" : ", raised at " + site_of(raised));
}

std::vector<ThreadStack> Interpreter::read(uint64_t thread, bool others) {
  const std::scoped_lock lock(reading_);
  reads = 0;
  std::vector<ThreadStack> stacks{
      {.thread = thread, .name = name_of(thread).value_or(std::to_string(thread))}};
  const void* address = PyInterpreterState_ThreadHead(PyInterpreterState_Main());
  for (size_t seen = 0; seen < kMaxThreads; ++seen) {
    const auto state = read_as<PyThreadState>(address);
    if (!state) {
      break;
    }
    const bool own = state->thread_id == thread;
    const bool holds = holds_gil(address, *state);
    const std::optional<std::string> name = name_of(state->thread_id);
    if (own || holds || ((others || !name) && stacks.size() <= kMaxOtherStacks)) {
      ThreadStack stack{state->thread_id, name.value_or(std::to_string(state->thread_id)), holds,
                        frames_from(innermost_frame(*state))};
      if (!stack.frames.empty()) {
        const auto& [function, line] = stack.frames.front();
        stack.is_idle = function->file == script_ && function->name == "<module>" &&
                        std::ranges::count(idle_lines_, line) != 0;
        stack.is_pythons = name || stack.frames.back().function->name == "_bootstrap";
        stack.handling = own ? exception_handled_by(state->exc_info) : "";
        (own ? stacks.front() : stacks.emplace_back()) = std::move(stack);
      }
    }
    address = state->next;
  }
  stacks.front().reads = reads;
  return stacks;
}

}  // namespace otelprof::python
