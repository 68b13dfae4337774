#include "python/footprint.h"

#include <algorithm>
#include <map>
#include <unordered_map>
#include <unordered_set>

#include "python/bindings.h"
#include "python/objects.h"
#include "python/tensor_memory.h"
#include "session/callbacks.h"

namespace otelprof::python::footprint {
namespace {

constexpr size_t kMaxOwners = 4096;
constexpr int kMaxDepth = 128;

// A step of a GAN has two of each.
constexpr int kWalksForAnOccasion = 2;

// Models or optimizers, by address.
struct Owners {
  std::unordered_map<PyObject*, Weak> known;
  // Owners that have gone are swept only once in this many additions, because a sweep reads all entries.
  size_t additions_until_sweep = 0;
};
using Tensors = std::unordered_map<PyObject*, py::object>;

struct Shared {
  // `torch._C.TensorBase`. It is null while nothing is measured.
  py::object tensor_class;
  py::object strided;
  py::object without_overrides;
  Owners models;
  Owners optimizers;
  // These may not have stepped yet.
  Owners built_optimizers;
  // By a module's address. It is empty unless some gradients are unused.
  std::unordered_map<PyObject*, GradientUse> gradient_uses;
  // An optimizer makes its state in its first step, so the footprint is measured then, at any level.
  bool has_new_optimizer = false;
  // The walks of the latest step that had any, by occasion.
  uint64_t walked_step = 0;
  std::array<int, 3> walks{};
};

// Never destroyed, since Python may be gone by then.
Shared& shared = *new Shared;

bool add(Owners& owners, PyObject* owner) noexcept {
  try {
    const auto found = owners.known.find(owner);
    if (!shared.tensor_class || (found != owners.known.end() && found->second.get().ptr() == owner)) {
      return false;
    }
    if (owners.additions_until_sweep-- == 0) {
      std::erase_if(owners.known, [](const auto& entry) { return entry.second.get().is_none(); });
      owners.additions_until_sweep = owners.known.size();
    }
    if (owners.known.size() >= kMaxOwners) {
      return false;
    }
    owners.known.insert_or_assign(owner, Weak(owner));
    return true;
  } catch (const std::exception&) {
    return false;
  }
}

// Reads a tensor's property through torch's own getter, whatever a subclass has put in its place.
class Property {
 public:
  explicit Property(const char* name) : getter_(shared.tensor_class.attr(name)) {}

  py::object of(py::handle tensor) const {
    PyObject* value = Py_TYPE(getter_.ptr())->tp_descr_get(getter_.ptr(), tensor.ptr(), nullptr);
    if (value == nullptr) {
      throw py::error_already_set();
    }
    return py::reinterpret_steal<py::object>(value);
  }

 private:
  py::object getter_;
};

void add_tensors(PyObject* value, Tensors& tensors, int depth = 0) {
  if (value == nullptr || depth > kMaxDepth) {
    return;
  }
  if (PyObject_TypeCheck(value, reinterpret_cast<PyTypeObject*>(shared.tensor_class.ptr())) != 0) {
    tensors.try_emplace(value, py::reinterpret_borrow<py::object>(value));
  } else if (PyList_Check(value) || PyTuple_Check(value)) {
    for (Py_ssize_t at = 0; at < PySequence_Fast_GET_SIZE(value); ++at) {
      add_tensors(PySequence_Fast_GET_ITEM(value, at), tensors, depth + 1);
    }
  } else {
    for_each_item(value, [&](py::handle, py::handle each) { add_tensors(each.ptr(), tensors, depth + 1); });
  }
}

// Each module with its own parameters.
using Modules = std::unordered_map<PyObject*, Tensors>;

void add_modules(py::handle module, Modules& modules, int depth) {
  static PyObject* const own = PyUnicode_InternFromString("_parameters");
  static PyObject* const children = PyUnicode_InternFromString("_modules");
  if (const auto [added, is_new] = modules.try_emplace(module.ptr()); is_new && depth <= kMaxDepth) {
    add_tensors(member(module.ptr(), own), added->second);
    for_each_item(member(module.ptr(), children),
                  [&](py::handle, py::handle child) { add_modules(child, modules, depth + 1); });
  }
}

void add_optimized(const py::object& optimizer, Tensors& parameters) {
  PyObject* groups = member(optimizer.ptr(), py::str("param_groups").ptr());
  for (Py_ssize_t at = 0; groups != nullptr && PyList_Check(groups) && at < PyList_GET_SIZE(groups); ++at) {
    add_tensors(PyDict_GetItemString(PyList_GET_ITEM(groups, at), "params"), parameters);
  }
}

// Of a DTensor, this rank's shard.
py::object local_part(const py::object& tensor) {
  static PyObject* const name = PyUnicode_InternFromString("_local_tensor");
  PyObject* slot = _PyType_Lookup(Py_TYPE(tensor.ptr()), name);
  return slot != nullptr && Py_TYPE(slot) == &PyMemberDescr_Type ? tensor.attr(name) : tensor;
}

// Views of one flat buffer share a storage.
void add_storage(const py::object& tensor, Storage storage, std::map<uint64_t, Storage>& storages) {
  static PyObject* const name = PyUnicode_InternFromString("__torch_dispatch__");
  // Such a subclass has no data of its own.
  if (PyObject* dispatch = _PyType_Lookup(Py_TYPE(tensor.ptr()), name);
      dispatch != nullptr && !PyCFunction_Check(dispatch)) {
    return;
  }
  const auto ask = [&](const char* method) {
    return shared.tensor_class.attr(method)(tensor).cast<int64_t>();
  };
  const int64_t offset = ask("storage_offset");
  if (const uint64_t address = tensor_memory::storage_address(tensor); address != 0) {
    storage.address = address;
    storage.device = static_cast<int32_t>(ask("get_device"));
    if (const auto [known, is_new] = storages.try_emplace(storage.address, storage); !is_new && offset != 0) {
      known->second.bytes += storage.bytes;
    }
  }
}

void emit_storages(const std::map<uint64_t, Storage>& storages) {
  std::string text;
  bool is_first = true;
  for (const auto& [address, storage] : storages) {
    text.append(reinterpret_cast<const char*>(&storage), sizeof storage);
    if (text.size() + sizeof storage > Ring::kMaxText || address == storages.rbegin()->first) {
      Recorder::emit(Storages{std::exchange(is_first, false)}, std::exchange(text, {}));
    }
  }
}

// `storages` is null unless they are wanted.
uint64_t bytes_of(const Tensors& tensors, Category category, std::map<uint64_t, Storage>* storages) {
  const Property layout("layout");
  const Property bytes("nbytes");
  uint64_t sum = 0;
  for (const auto& [address, tensor] : tensors) {
    // Measuring a sparse tensor takes ops, which would show in the trace.
    if (const py::object local = local_part(tensor); layout.of(local).is(shared.strided)) {
      const py::object size = bytes.of(local);
      const uint64_t own = PyLong_CheckExact(size.ptr()) ? size.cast<uint64_t>() : 0;
      sum += own;
      if (storages != nullptr && own != 0) {
        add_storage(local, {.bytes = own, .category = category}, *storages);
      }
    }
  }
  return sum;
}

std::vector<py::object> living(const Owners& owners) {
  std::vector<py::object> all;
  all.reserve(owners.known.size());
  for (const auto& [address, owner] : owners.known) {
    all.push_back(owner.get());
  }
  return all;
}

void note_gradient_uses(const Modules& modules, const Tensors& with_gradients, Tensors optimized) {
  for (const py::object& optimizer : living(shared.built_optimizers)) {
    add_optimized(optimizer, optimized);
  }
  std::unordered_set<PyObject*> in_modules;
  bool has_unused = false;
  shared.gradient_uses.clear();
  for (const auto& [module, parameters] : modules) {
    for (const auto& [address, parameter] : parameters) {
      if (optimized.contains(address)) {
        in_modules.insert(address);
        shared.gradient_uses[module] = GradientUse::Optimized;
      } else if (with_gradients.contains(address)) {
        has_unused = true;
        shared.gradient_uses.try_emplace(module, GradientUse::Unused);
      }
    }
  }
  // An optimizer may hold copies of the parameters, as DeepSpeed's does, and the job may have none at all.
  if (!has_unused || optimized.empty() || in_modules.size() < optimized.size()) {
    shared.gradient_uses.clear();
  }
}

Footprint count() {
  Tensors optimized;
  Tensors state;
  for (const py::object& optimizer : living(shared.optimizers)) {
    add_optimized(optimizer, optimized);
    add_tensors(member(optimizer.ptr(), py::str("state").ptr()), state);
  }
  Modules modules;
  for (const py::object& model : living(shared.models)) {
    add_modules(model, modules, 0);
  }
  Tensors parameters = optimized;
  for (const auto& [module, own] : modules) {
    parameters.insert(own.begin(), own.end());
  }
  const Property is_leaf("is_leaf");
  const Property gradient("grad");
  const Property requires_grad("requires_grad");
  Tensors gradients;
  Tensors trainable;
  Tensors with_gradients;
  for (const auto& [address, parameter] : parameters) {
    add_tensors(requires_grad.of(parameter).ptr() == Py_True ? address : nullptr, trainable);
    // A backward pass replaces gradients without the GIL, and reading one meanwhile can crash.
    if (is_leaf.of(parameter).ptr() == Py_True && callbacks::may_read_gradients()) {
      const py::object own = gradient.of(parameter);
      add_tensors(own.ptr(), gradients);
      add_tensors(!own.is_none() && trainable.contains(address) ? address : nullptr, with_gradients);
    }
  }
  if (!with_gradients.empty()) {
    note_gradient_uses(modules, with_gradients, std::move(optimized));
  }
  std::map<uint64_t, Storage> storages;
  auto* wanted = callbacks::deep() ? &storages : nullptr;
  const Footprint footprint{
      bytes_of(parameters, Category::Parameters, wanted), bytes_of(gradients, Category::Gradients, wanted),
      bytes_of(state, Category::OptimizerState, wanted), bytes_of(trainable, Category::Parameters, nullptr)};
  emit_storages(storages);
  return footprint;
}

}  // namespace

void note_model(PyObject* model) noexcept { add(shared.models, model); }

void note_optimizer(PyObject* optimizer) noexcept {
  shared.has_new_optimizer = add(shared.optimizers, optimizer) || shared.has_new_optimizer;
}

GradientUse gradient_use(PyObject* module) noexcept {
  const auto found = shared.gradient_uses.find(module);
  return found != shared.gradient_uses.end() ? found->second : GradientUse::Unknown;
}

bool is_due() noexcept { return shared.has_new_optimizer || callbacks::deep(); }

void measure(Occasion occasion) noexcept {
  const std::shared_ptr<StepTracker> tracker = is_due() ? callbacks::tracker() : nullptr;
  if (!tracker) {
    return;
  }
  if (const uint64_t step = tracker->steps_begun(); std::exchange(shared.walked_step, step) != step) {
    shared.walks = {};
  }
  if (int& walks = shared.walks[index(occasion)]; walks < kWalksForAnOccasion) {
    ++walks;
    measure_now();
  }
}

void measure_now() noexcept {
  if (!shared.tensor_class) {
    return;
  }
  shared.has_new_optimizer = false;
  const own_time::ScopedLongSection timed(own_time::Account::Ops);
  try {
    const py::object block = shared.without_overrides();
    const py::object leave = block.attr("__exit__");
    block.attr("__enter__")();
    try {
      Recorder::emit(count());
    } catch (const std::exception&) {
      Recorder::emit(Loss{"details", "unreadable"});
    }
    leave();
  } catch (const std::exception&) {
    Recorder::emit(Loss{"details", "unreadable"});
  }
}

}  // namespace otelprof::python::footprint

void otelprof::python::bind_footprint(py::module_& module) {
  using footprint::shared;
  module.def("measure_footprint_with",
             [](const py::type& tensor_class, const py::object& strided, const py::type& without_overrides) {
               shared = {tensor_class, strided, without_overrides};
             });
  module.def("find_storages_with", tensor_memory::find_storages_with);
  module.def("note_built_optimizer",
             [](py::handle optimizer) { footprint::add(shared.built_optimizers, optimizer.ptr()); });
  module.def("forget_footprint", [] { shared = {}; });
}
