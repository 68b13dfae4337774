#include "python/model_methods.h"

#include <array>
#include <atomic>

#include "base/hash.h"
#include "python/layout.h"

namespace otelprof::python::model_methods {
namespace {

// Only a thread with the GIL writes an entry. The drain thread reads with no lock, so a fork cannot catch it
// holding one. Each code object is kept for good, so that no other gets its address.
struct Entry {
  std::atomic<const void*> code = nullptr;
  std::atomic<ModelMethod> method = ModelMethod::None;
};
constinit std::array<Entry, 1024> entries;
// Guarded by the GIL. After a method has been found, this many backward passes look for it in their stacks.
int passes_to_check = 0;

// The code's entry, or else a free one, or else null.
Entry* entry_for(const void* code) {
  constexpr size_t kMaxProbes = 16;
  const uint64_t hash = scramble(reinterpret_cast<uintptr_t>(code));
  for (size_t probe = 0; probe < kMaxProbes; ++probe) {
    Entry& entry = entries[(hash + probe) % entries.size()];
    if (const void* held = entry.code.load(); held == code || held == nullptr) {
      return &entry;
    }
  }
  return nullptr;
}

// Calls `visit(frame, code)` for the calling thread's innermost frames.
template <class Visit>
void for_each_frame(int limit, Visit visit) {
  const void* address = layout::is_trusted() ? layout::own_innermost_frame() : nullptr;
  for (int depth = 0; address != nullptr && depth < limit; ++depth) {
    const layout::Frame frame = layout::own_frame(address);
    auto* code = static_cast<PyObject*>(const_cast<void*>(frame.code));
    if (!frame.is_internal && code != nullptr && PyCode_Check(code)) {
      visit(address, code);
    }
    address = frame.caller;
  }
}

// A function such as `rollout(agent)` takes a module first too.
bool takes_self(PyObject* code) {
  PyObject* names = PyObject_GetAttrString(code, "co_varnames");
  const bool does = names != nullptr && PyTuple_Check(names) && PyTuple_GET_SIZE(names) > 0 &&
                    PyUnicode_CompareWithASCIIString(PyTuple_GET_ITEM(names, 0), "self") == 0;
  names != nullptr ? Py_DECREF(names) : PyErr_Clear();
  return does;
}

}  // namespace

void note_call(PyTypeObject* module_class, bool with_grad) noexcept {
  // Decorators, comprehensions and helpers may lie between a method and its layer.
  constexpr int kMaxFrames = 6;
  constexpr int kPassesToCheck = 16;
  const ModelMethod method = with_grad ? ModelMethod::WithGrad : ModelMethod::NoGrad;
  for_each_frame(kMaxFrames, [&](const void* frame, PyObject* code) {
    PyObject* first =
        reinterpret_cast<PyCodeObject*>(code)->co_argcount > 0 ? layout::own_first_local(frame) : nullptr;
    first = first != nullptr && PyCell_Check(first) ? PyCell_GET(first) : first;
    Entry* entry =
        first != nullptr && PyObject_TypeCheck(first, module_class) != 0 ? entry_for(code) : nullptr;
    if (entry != nullptr && entry->code == nullptr) {
      entry->code = Py_NewRef(code);
      entry->method = takes_self(code) ? method : ModelMethod::None;
      passes_to_check = kPassesToCheck;
    } else if (entry != nullptr && entry->method != ModelMethod::None) {
      entry->method.store(method, std::memory_order_relaxed);
    }
  });
}

void note_backward() noexcept {
  constexpr int kMaxFrames = 64;
  if (passes_to_check == 0) {
    return;
  }
  --passes_to_check;
  for_each_frame(kMaxFrames, [](const void* /*frame*/, PyObject* code) {
    if (Entry* entry = entry_for(code)) {
      entry->method = ModelMethod::None;
    }
  });
}

ModelMethod find(const void* code) noexcept {
  const Entry* entry = entry_for(code);
  return entry != nullptr && entry->code == code ? entry->method.load() : ModelMethod::None;
}

}  // namespace otelprof::python::model_methods
