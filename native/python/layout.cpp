#include "python/layout.h"

#include <frameobject.h>
#include <sys/uio.h>
#include <unistd.h>

// Another release, or one without the GIL, gets no frames. So its layout cannot break the build.
#if PY_VERSION_HEX >= 0x03100000 || defined(Py_GIL_DISABLED)
#define OTELPROF_UNKNOWN_PYTHON
#endif

// The layout of frames is private from Python 3.11.
#ifndef OTELPROF_UNKNOWN_PYTHON
#define Py_BUILD_CORE
#if PY_VERSION_HEX >= 0x030B0000
#include <internal/pycore_frame.h>
#endif
#if PY_VERSION_HEX >= 0x030E0000
#include <internal/pycore_interpframe_structs.h>
#endif
#endif

#include <algorithm>
#include <atomic>
#include <cstring>

#include "base/utf8.h"

namespace otelprof::python::layout {
namespace {

constexpr Py_ssize_t kMaxCharacters = 1024;
constexpr Py_ssize_t kMaxLineTable = 1U << 20U;

constinit thread_local uint64_t copies = 0;
constinit thread_local Process other;
std::atomic<bool> trusted = false;

const void* after(const void* address, size_t bytes) { return static_cast<const char*>(address) + bytes; }

}  // namespace

void trust(bool is_right) { trusted = is_right; }

bool is_trusted() { return trusted.load(std::memory_order_relaxed); }

Reading::Reading(Process process) { other = process; }

Reading::~Reading() { other = {}; }

const void* moved(const void* address) { return static_cast<const char*>(address) + other.slide; }

bool copy(void* to, const void* from, size_t size) {
  ++copies;
  const iovec local{to, size};
  const iovec remote{const_cast<void*>(from), size};
  return process_vm_readv(other.pid != 0 ? other.pid : getpid(), &local, 1, &remote, 1, 0) ==
         static_cast<ssize_t>(size);
}

uint64_t copies_made() { return copies; }

std::string read_text(const void* address) {
  const auto header = read_as<PyASCIIObject>(address);
  if (!header || header->ob_base.ob_type != moved(&PyUnicode_Type) || header->state.compact == 0) {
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

std::vector<const void*> read_tuple(const void* address) {
  constexpr Py_ssize_t kMaxItems = 256;
  const auto header = read_as<PyVarObject>(address);
  std::vector<const void*> items(header && header->ob_base.ob_type == moved(&PyTuple_Type)
                                     ? std::clamp<Py_ssize_t>(header->ob_size, 0, kMaxItems)
                                     : 0);
  items.resize(copy(static_cast<void*>(items.data()), after(address, offsetof(PyTupleObject, ob_item)),
                    items.size() * sizeof(void*))
                   ? items.size()
                   : 0);
  return items;
}

#ifdef OTELPROF_UNKNOWN_PYTHON

std::optional<Frame> read_frame(const void* /*address*/) { return std::nullopt; }
Frame own_frame(const void* /*address*/) { return {}; }
PyObject* own_first_local(const void* /*address*/) { return nullptr; }
const void* frame_in(const void* /*frame_object*/) { return nullptr; }
int line_at(std::string_view /*table*/, int line, ptrdiff_t /*offset*/) { return line; }
const void* innermost_frame(const PyThreadState& /*state*/) { return nullptr; }
const void* own_innermost_frame() { return nullptr; }
bool holds_gil(const void* /*address*/, const PyThreadState& /*state*/) { return false; }
std::vector<Thread> list_threads() { return {}; }
bool add_recursion_levels(int /*levels*/) { return false; }

#else

#if PY_VERSION_HEX >= 0x030B0000

using RawFrame = _PyInterpreterFrame;

Frame own_frame(const void* address) {
  const auto* frame = static_cast<const RawFrame*>(address);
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
  return Frame{frame->previous, code, static_cast<const char*>(instruction) - static_cast<const char*>(first),
               frame->previous == nullptr && frame->owner == FRAME_OWNED_BY_GENERATOR,
               frame->owner > FRAME_OWNED_BY_FRAME_OBJECT};
}

namespace {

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

}  // namespace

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

using RawFrame = PyFrameObject;

Frame own_frame(const void* address) {
  const auto* frame = static_cast<const RawFrame*>(address);
  return {frame->f_back, frame->f_code, 2 * ptrdiff_t{frame->f_lasti},
          frame->f_back == nullptr && frame->f_state != FRAME_EXECUTING};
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

std::optional<Frame> read_frame(const void* address) {
  const auto copied = read_as<RawFrame>(address);
  return copied ? std::optional(own_frame(&*copied)) : std::nullopt;
}

PyObject* own_first_local(const void* address) {
  const auto* frame = static_cast<const RawFrame*>(address);
#if PY_VERSION_HEX >= 0x030E0000
  return reinterpret_cast<PyObject*>(frame->localsplus[0].bits & ~uintptr_t{3});
#elif PY_VERSION_HEX >= 0x030B0000
  return frame->localsplus[0];
#else
  return frame->f_localsplus[0];
#endif
}

const void* own_innermost_frame() {
  // Autograd's threads have no state while they run no Python.
  const PyThreadState* state = PyGILState_GetThisThreadState();
#if PY_VERSION_HEX >= 0x030B0000 && PY_VERSION_HEX < 0x030D0000
  return state != nullptr ? state->cframe->current_frame : nullptr;
#else
  return state != nullptr ? innermost_frame(*state) : nullptr;
#endif
}

bool add_recursion_levels(int levels) {
  if (levels > 0 && !is_trusted()) {
    return false;
  }
#if PY_VERSION_HEX >= 0x030C0000
  PyThreadState_Get()->py_recursion_remaining += levels;
#elif PY_VERSION_HEX >= 0x030B0000
  PyThreadState_Get()->recursion_remaining += levels;
#else
  PyThreadState_Get()->recursion_depth -= levels;
#endif
  return true;
}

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

std::vector<Thread> list_threads() {
  std::vector<Thread> threads;
  const void* address = PyInterpreterState_ThreadHead(PyInterpreterState_Main());
  while (threads.size() < kMaxThreads) {
    const auto state = read_as<PyThreadState>(address);
    if (!state) {
      break;
    }
    threads.push_back({address, state->thread_id, holds_gil(address, *state), state->exc_info});
#if PY_VERSION_HEX >= 0x030B0000
    threads.back().system_id = state->native_thread_id;
#endif
    address = state->next;
  }
  return threads;
}

#endif

}  // namespace otelprof::python::layout
