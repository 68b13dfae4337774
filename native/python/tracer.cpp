#include "python/tracer.h"

#include <frameobject.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <stdexcept>
#include <unordered_map>
#include <unordered_set>
#include <utility>
#include <vector>

#include "python/bindings.h"
#include "session/callbacks.h"

namespace otelprof::python::tracer {
namespace {

constexpr size_t kMaxCodes = 16'384;
constexpr size_t kMaxOptimizers = 4096;
constexpr size_t kMaxModules = 65'536;

struct Code {
  bool is_users = false;
  uint32_t file_size = 0;
  std::string file_and_function;
};

struct Module {
  std::string path;
  PyTypeObject* type = nullptr;
};

// Guarded by the GIL, and never destroyed, since Python may be gone by then.
struct Shared {
  // `otelprof.hooks.modules.TracerHelper`
  py::object helper;
  py::object module_call;
  // Each code object is held, so that its address is not reused.
  std::unordered_map<PyObject*, std::pair<py::object, std::shared_ptr<const Code>>> codes;
  // Cleared after each step, because it holds no reference to the modules.
  std::unordered_map<PyObject*, Module> modules;
  // An optimizer makes its state in its first step, so the footprint is measured then, at any level.
  std::unordered_set<PyObject*> optimizers;
  bool has_new_optimizer = false;
};
Shared& shared = *new Shared;

struct UserFrame {
  // A reference, in case another tool takes the hook and the frame's return is never seen.
  PyFrameObject* frame;
  std::shared_ptr<const Code> code;
};

struct ThreadTrace {
  PyThreadState* state = nullptr;
  std::vector<UserFrame> user_frames;
  // The frames of open module calls, which serve as their ranges' tokens.
  std::vector<uint64_t> modules;
  std::pair<const Code*, int> last_site;
  bool saw_deep = false;
  bool suspended = false;
};
thread_local ThreadTrace trace;

int on_profile_event(PyObject* unused, PyFrameObject* frame, int what, PyObject* argument);

// Whenever Python runs, another thread may stop the session and take the helper away.
py::object helper_method(const char* name) {
  if (!shared.helper) {
    throw std::runtime_error("stopped");
  }
  return shared.helper.attr(name);
}

bool is_installed() { return trace.state != nullptr && trace.state->c_profilefunc == on_profile_event; }

py::object code_of(PyFrameObject* frame) {
  return py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(PyFrame_GetCode(frame)));
}

const std::shared_ptr<const Code>& describe(const py::object& code) {
  if (const auto known = shared.codes.find(code.ptr()); known != shared.codes.end()) {
    return known->second.second;
  }
  const py::object file = code.attr("co_filename");
  // File and function must fit one record together.
  const std::string path(first_bytes(utf8_of(file), Names::kMaxBytes));
  auto described =
      std::make_shared<Code>(Code{helper_method("is_users")(file).cast<bool>(),
                                  static_cast<uint32_t>(path.size()), path + utf8_of(code.attr("co_name"))});
  if (shared.codes.size() >= kMaxCodes) {
    shared.codes.clear();
  }
  return (shared.codes[code.ptr()] = {code, std::move(described)}).second;
}

int instruction_of(PyFrameObject* frame) {
#if PY_VERSION_HEX >= 0x030B0000
  return PyFrame_GetLasti(frame);
#else
  return frame->f_lasti;
#endif
}

// Runs without the GIL. It only reads this thread's own frames, which stand still while it is in an op.
void emit_site() {
  const UserFrame* user = is_installed() && !trace.user_frames.empty() ? &trace.user_frames.back() : nullptr;
  const std::pair<const Code*, int> site{user != nullptr ? user->code.get() : nullptr,
                                         user != nullptr ? instruction_of(user->frame) : 0};
  if (std::exchange(trace.last_site, site) == site) {
    return;
  }
  if (user == nullptr) {
    Recorder::emit(CallSite{});
  } else {
    const auto line = static_cast<uint32_t>(std::max(PyFrame_GetLineNumber(user->frame), 0));
    Recorder::emit(CallSite{line, user->code->file_size}, user->code->file_and_function);
  }
}

void learn_modules(py::handle module, const std::string& path) {
  if (shared.modules.size() >= kMaxModules ||
      !shared.modules.try_emplace(module.ptr(), Module{path, Py_TYPE(module.ptr())}).second) {
    return;
  }
  // Not through `named_modules`, which a module can override.
  const py::object children =
      py::reinterpret_borrow<py::dict>(module.attr("__dict__")).attr("get")("_modules");
  if (PyDict_Check(children.ptr())) {
    for (const auto& [name, child] : py::reinterpret_borrow<py::dict>(children)) {
      if (!child.is_none()) {
        learn_modules(child, (path.empty() ? "" : path + ".") + utf8_of(name));
      }
    }
  }
}

void begin_module(PyFrameObject* frame) {
  const py::object module = py::handle(reinterpret_cast<PyObject*>(frame)).attr("f_locals")["self"];
  auto known = shared.modules.find(module.ptr());
  if (known == shared.modules.end() || known->second.type != Py_TYPE(module.ptr())) {
    shared.modules.erase(module.ptr());
    learn_modules(module, "");
    helper_method("saw_model")(module);
    known = shared.modules.find(module.ptr());
  }
  const std::string_view path = known != shared.modules.end() ? std::string_view(known->second.path) : "";
  const std::string_view type = Py_TYPE(module.ptr())->tp_name;
  trace.modules.push_back(reinterpret_cast<uintptr_t>(frame));
  emit_site();
  Recorder::emit(RangeBegin{trace.modules.back(), Kind::Module}, path.empty() ? type : path);
  Recorder::emit(ModuleClass{path.empty()}, type);
}

void end_module() {
  Recorder::emit(RangeEnd{trace.modules.back(), true});
  trace.modules.pop_back();
}

void push_if_users(PyFrameObject* frame, const py::object& code) {
  if (const std::shared_ptr<const Code>& described = describe(code); described->is_users) {
    trace.user_frames.push_back({frame, described});
    Py_INCREF(frame);
  }
}

void pop_user_frame() {
  PyFrameObject* frame = trace.user_frames.back().frame;
  trace.user_frames.pop_back();
  Py_DECREF(frame);
}

void unhook() {
  if (is_installed()) {
    PyEval_SetProfile(nullptr, nullptr);
  }
  trace.state = nullptr;
  while (!trace.user_frames.empty()) {
    pop_user_frame();
  }
}

void stop() {
  unhook();
  while (!trace.modules.empty()) {
    end_module();
  }
}

void hook() {
  PyThreadState* state = PyThreadState_Get();
  if (!shared.helper || state->c_profilefunc != nullptr) {
    return;
  }
  unhook();
  auto frame = py::reinterpret_borrow<py::object>(reinterpret_cast<PyObject*>(PyEval_GetFrame()));
  for (; frame && !frame.is_none(); frame = frame.attr("f_back")) {
    auto* running = reinterpret_cast<PyFrameObject*>(frame.ptr());
    push_if_users(running, code_of(running));
  }
  std::ranges::reverse(trace.user_frames);
  trace.state = state;
  trace.saw_deep = false;
  PyEval_SetProfile(on_profile_event, nullptr);
}

void on_call(PyFrameObject* frame) {
  // The hook goes in just ahead of a deep step, and takes itself out when no step is deep any more.
  const bool deep = callbacks::deep();
  if (!callbacks::connected() || !shared.helper || (std::exchange(trace.saw_deep, deep) && !deep)) {
    stop();
  } else if (const py::object code = code_of(frame); code.is(shared.module_call)) {
    begin_module(frame);
  } else {
    push_if_users(frame, code);
  }
}

int raise_in_job(void* pending) {
  const std::unique_ptr<py::error_already_set> error(static_cast<py::error_already_set*>(pending));
  error->restore();
  return -1;
}

// A signal handler can run, and raise, inside the helper's Python. That exception is the job's.
bool passed_to_job(const py::error_already_set& error) {
  const py::object helper = shared.helper;
  const auto ours = py::reinterpret_steal<py::object>(
      helper ? PyObject_CallMethod(helper.ptr(), "raised_by_us", "OO", error.value().ptr(),
                                   error.trace() ? error.trace().ptr() : Py_None)
             : nullptr);
  PyErr_Clear();
  return ours.ptr() != Py_True && Py_AddPendingCall(raise_in_job, new py::error_already_set(error)) == 0;
}

// A failure of ours must not become the job's exception.
template <class Action>
void contained(Action action) noexcept {
  try {
    action();
  } catch (const std::exception& error) {
    stop();
    if (const auto* raised = dynamic_cast<const py::error_already_set*>(&error);
        raised != nullptr && passed_to_job(*raised)) {
      return;
    }
    if (const py::object helper = std::exchange(shared.helper, {})) {
      // In tests the helper raises, and Python reports that.
      if (!py::reinterpret_steal<py::object>(PyObject_CallMethod(helper.ptr(), "fail", "s", error.what()))) {
        PyErr_WriteUnraisable(helper.ptr());
      }
    }
  }
}

int on_profile_event(PyObject* /*unused*/, PyFrameObject* frame, int what, PyObject* /*argument*/) {
  if (what == PyTrace_CALL) {
    contained([frame] { on_call(frame); });
  } else if (what == PyTrace_RETURN) {
    if (!trace.modules.empty() && trace.modules.back() == reinterpret_cast<uintptr_t>(frame)) {
      end_module();
    } else if (!trace.user_frames.empty() && trace.user_frames.back().frame == frame) {
      pop_user_frame();
    }
  }
  return 0;
}

std::optional<Level> coming_level() {
  const std::shared_ptr<StepTracker> tracker = callbacks::tracker();
  return tracker ? tracker->coming_level() : Level::Steps;
}

}  // namespace

void follow_level() {
  const std::optional<Level> level = coming_level();
  if (!level || trace.suspended) {
    return;
  }
  if (level != Level::Deep || !is_installed()) {
    stop();
  }
  if (level == Level::Deep) {
    // A new session must be told the call site again.
    trace.last_site = {nullptr, -1};
    contained(hook);
  }
}

void suspend() {
  trace.suspended = is_installed();
  if (trace.suspended) {
    unhook();
  }
}

void resume() {
  if (std::exchange(trace.suspended, false)) {
    contained(hook);
  }
}

void note_optimizer(py::handle optimizer) {
  const bool is_new =
      shared.optimizers.size() < kMaxOptimizers && shared.optimizers.insert(optimizer.ptr()).second;
  shared.has_new_optimizer = shared.has_new_optimizer || is_new;
  if ((callbacks::deep() || is_new) && shared.helper) {
    contained([&] { helper_method("saw_optimizer")(optimizer); });
  }
}

void measure_footprint() {
  if (!(std::exchange(shared.has_new_optimizer, false) || callbacks::deep()) || !shared.helper) {
    return;
  }
  contained([] {
    const auto [parameters, gradients, state] = helper_method("footprint")().cast<std::array<uint64_t, 3>>();
    Recorder::emit(Footprint{parameters, gradients, state});
    shared.modules.clear();
  });
}

}  // namespace otelprof::python::tracer

void otelprof::python::bind_tracer(py::module_& module) {
  using namespace tracer;
  callbacks::find_call_sites_with(emit_site);
  module.def("trace_with", [](const py::object& helper) {
    stop();
    shared = {};
    if (!helper.is_none()) {
      shared.helper = helper;
      shared.module_call = helper.attr("module_call");
    }
  });
}
