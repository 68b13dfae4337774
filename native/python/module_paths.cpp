#include "python/module_paths.h"

#include <unordered_map>

#include "python/bindings.h"
#include "python/call_sites.h"
#include "python/footprint.h"
#include "python/model_calls.h"
#include "python/objects.h"
#include "session/callbacks.h"

namespace otelprof::python::module_paths {
namespace {

constexpr size_t kMaxModules = 65'536;
constexpr int kMaxDepth = 128;
// A job may rearrange its model, so paths that are older than this are found again.
constexpr Nanos kFreshFor = kSecond;
constexpr Nanos kLeastTimeBetweenClears = 30 * kSecond;

struct Known {
  Weak module;
  // Empty for a model itself.
  std::string path;
  // The class of the model that has this path.
  std::string model;
  Nanos found_at = 0;
};

// Shared by all threads, and never destroyed, since Python may be gone by then.
auto& known = *new std::unordered_map<PyObject*, Known>;
// No range of torch's has such a token.
uint64_t last_token = uint64_t{1} << 63U;

const Known* find(PyObject* module) {
  const auto found = known.find(module);
  return found != known.end() && found->second.module.get().ptr() == module ? &found->second : nullptr;
}

void walk(py::handle module, const std::string& path, const std::string& model, Nanos now, int depth) {
  static PyObject* const children = PyUnicode_InternFromString("_modules");
  // A module that the model holds twice keeps its first path.
  const Known* earlier = find(module.ptr());
  if ((earlier != nullptr && earlier->found_at == now) || depth > kMaxDepth ||
      known.size() >= 2 * kMaxModules) {
    return;
  }
  Known entry{Weak(module), path, model, now};
  known[module.ptr()] = std::move(entry);
  model_calls::watch_class_of(module.ptr());
  for_each_item(member(module.ptr(), children), [&](py::handle name, py::handle child) {
    walk(child, (path.empty() ? "" : path + ".") + utf8_of(name), model, now, depth + 1);
  });
}

void learn(PyObject* model) {
  const own_time::ScopedLongSection timed(own_time::Account::Ops);
  // A huge model fills the table by itself, and would be walked again for each module that it does not hold.
  static Nanos cleared_at = 0;
  const Nanos now = monotonic_now();
  if (known.size() >= kMaxModules && now - cleared_at > kLeastTimeBetweenClears) {
    known.clear();
    cleared_at = now;
  }
  walk(model, "", Py_TYPE(model)->tp_name, now, 0);
  footprint::note_model(model);
}

bool is_stale_model(PyObject* module) {
  const Known* model = find(module);
  return model != nullptr && model->path.empty() && monotonic_now() - model->found_at > kFreshFor;
}

const Known* path_of(PyObject* module, PyObject* model) {
  // A step may turn deep in the middle of a model's call, when another thread's step begins.
  if (model == nullptr ? is_stale_model(module) : find(model) == nullptr) {
    learn(model == nullptr ? module : model);
  }
  if (const Known* found = find(module)) {
    return found;
  }
  // The running model does not hold it, so it is a model of its own.
  learn(module);
  return find(module);
}

}  // namespace

uint64_t begin_call(PyObject* module, PyObject* model) noexcept {
  const std::string_view type = Py_TYPE(module)->tp_name;
  try {
    if (const Known* found = path_of(module, model)) {
      const std::string classes = std::string(type) + found->model;
      call_sites::emit();
      Recorder::emit(RangeBegin{++last_token, Kind::Module}, found->path.empty() ? type : found->path);
      Recorder::emit(ModuleClass{found->path.empty(), static_cast<uint32_t>(found->model.size()),
                                 footprint::gradient_use(module)},
                     classes);
      return last_token;
    }
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
    // There is no memory. The module's ops then belong to its caller.
  }
  return 0;
}

void forget() { known.clear(); }

}  // namespace otelprof::python::module_paths
