// Sees each collective with its process group, whether Python, DDP's reducer or compiled code launches it.
// All of those call an op of the namespace `c10d`. This gives each such op a kernel for the dispatch key
// `BackendSelect`, which reports the call and passes it on. It never reads a tensor's data.
#include "probe.h"

#ifdef OTELPROF_DISTRIBUTED
#include <dlfcn.h>
#include <torch/library.h>

#include <algorithm>
#include <array>
#include <mutex>
#include <numeric>
#include <string_view>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

namespace probe {
namespace {

constexpr c10::DispatchKeySet kAfterOurs(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::BackendSelect);

struct Op {
  const char* name;
  const char* kind;
};

constexpr std::array<Op, 20> kOps{{{"allreduce_", "all_reduce"},
                                   {"allreduce_coalesced_", "all_reduce"},
                                   {"allgather_", "all_gather"},
                                   {"_allgather_base_", "all_gather"},
                                   {"allgather_coalesced_", "all_gather"},
                                   {"allgather_into_tensor_coalesced_", "all_gather"},
                                   {"reduce_scatter_", "reduce_scatter"},
                                   {"_reduce_scatter_base_", "reduce_scatter"},
                                   {"reduce_scatter_tensor_coalesced_", "reduce_scatter"},
                                   {"alltoall_", "all_to_all"},
                                   {"alltoall_base_", "all_to_all"},
                                   {"broadcast_", "broadcast"},
                                   {"reduce_", "reduce"},
                                   {"gather_", "gather"},
                                   {"scatter_", "scatter"},
                                   {"barrier", "barrier"},
                                   {"monitored_barrier_", "barrier"},
                                   {"send", "send"},
                                   {"recv_", "recv"},
                                   {"recv_any_source_", "recv"}}};

// The first tensor of an argument, and the bytes of all.
struct Tensors {
  void add(const c10::IValue& value) {
    if (value.isList()) {
      for (const c10::IValue& each : value.toListRef()) {
        add(each);
      }
    } else if (value.isTensor() && value.toTensor().defined()) {
      const c10::TensorImpl& tensor = *value.unsafeToTensorImpl();
      if (!tensor.is_python_dispatch() && !tensor.has_symbolic_sizes_strides() && !tensor.is_nested()) {
        first = first != nullptr ? first : &tensor;
        bytes += tensor.numel() * static_cast<int64_t>(tensor.dtype().itemsize());
      }
    }
  }

  const c10::TensorImpl* first = nullptr;
  int64_t bytes = 0;
};

// Empty if the backend does not say. torch's `fake` backend has no options, and some others throw.
std::vector<uint64_t> members_of(c10d::Backend& backend) {
  std::vector<uint64_t> members;
  try {
    const auto options = backend.getBackendOptions();
    if (!options) {
      return members;
    }
    members = options->global_ranks_in_group;
  } catch (const std::exception&) {
    return members;
  }
  // The default group lists none.
  if (members.empty()) {
    members.resize(backend.getSize());
    std::iota(members.begin(), members.end(), 0);
  }
  return members;
}

class Observer final : public c10::OperatorKernel {
 public:
  Observer(const char* kind, const c10::FunctionSchema& schema) : kind_(kind) {
    const auto place = [&](const char* name) { return schema.argumentIndexWithName(name).value_or(-1); };
    group_ = place("process_group");
    peer_ = std::max(place("src"), place("dst"));
  }

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) const {
    const Ticket ticket = begin(torch::jit::last(*stack, op.schema().arguments().size()));
    try {
      op.redispatchBoxed(keys & kAfterOurs, stack);
    } catch (const std::exception&) {
      core.end_launch(ticket.number, kOtelprofFailed);
      throw;
    }
    if (op.schema().returns().empty() || stack->empty()) {
      core.end_launch(ticket.number, kOtelprofDone);
    } else {
      const bool is_watched = ticket.has_future && watch(stack->back(), ticket.number);
      core.end_launch(ticket.number, is_watched ? kOtelprofWatched : kOtelprofUnwatched);
    }
  }

 private:
  struct Ticket {
    uint64_t number = 0;
    bool has_future = false;
  };

  [[nodiscard]] Ticket begin(c10::ArrayRef<c10::IValue> arguments) const noexcept try {
    // NCCL's tests give the larger of the input and the output as a collective's size.
    Tensors largest;
    for (const c10::IValue& argument : arguments.slice(0, group_)) {
      Tensors own;
      own.add(argument);
      largest = largest.first == nullptr || own.bytes > largest.bytes ? own : largest;
    }
    if (largest.first == nullptr || largest.first->is_meta()) {
      return {};
    }
    const auto group = arguments[group_].toCustomClass<c10d::ProcessGroup>();
    const auto backend = group ? group->getBackend(largest.first->device_type()) : nullptr;
    if (!backend) {
      return {};
    }
    const std::string library = backend->getBackendName();
    const bool is_on_device = !largest.first->is_cpu() && library != "gloo";
    OtelprofGroup known{group->getGroupName().c_str(), group->getGroupDesc().c_str(), nullptr,
                        static_cast<uint32_t>(backend->getSize()), is_on_device};
    int32_t index = core.find_group(&known);
    if (index == kOtelprofNewGroup) {
      const std::vector<uint64_t> members = members_of(*backend);
      known.members = members.size() == known.size ? members.data() : nullptr;
      index = core.add_group(&known);
    }
    const bool moves_data = std::string_view(kind_) != "barrier";
    const c10::IntArrayRef sizes = moves_data ? largest.first->sizes_default() : c10::IntArrayRef();
    const OtelprofLaunch launch{.group = index,
                                .peer = peer_ >= 0 ? static_cast<int32_t>(arguments[peer_].toInt()) : -1,
                                .kind = kind_,
                                .dtype = moves_data ? dtype_name(largest.first->dtype().toScalarType()) : "",
                                .bytes = moves_data ? largest.bytes : 0,
                                .sizes = sizes.data(),
                                .dimensions = static_cast<uint32_t>(sizes.size())};
    const bool is_pairwise = std::string_view(kind_) == "send" || std::string_view(kind_) == "recv";
    // gloo does these as several others, behind a work that has no future.
    const bool is_composite = std::string_view(kind_) == "reduce_scatter";
    return {core.begin_launch(&launch),
            library == "gloo" && largest.first->is_cpu() && !is_pairwise && !is_composite};
  } catch (const std::exception&) {
    return {};
  }

  // gloo opens its range on another thread, and DDP waits in C++. So only the future shows the end.
  static bool watch(const c10::IValue& result, uint64_t ticket) noexcept try {
    const auto work = result.toCustomClass<c10d::Work>();
    const auto future = work ? work->getFuture() : nullptr;
    if (future) {
      future->addCallback([ticket](c10::ivalue::Future& done) { core.end_work(ticket, done.hasError()); },
                          false);
    }
    return static_cast<bool>(future);
  } catch (const std::exception&) {
    return false;
  }

  const char* kind_;
  int group_;
  int peer_;
};

}  // namespace

// The kernels stay for good, because another thread may be in one.
bool watch_collectives() try {
  static const bool is_watched = [] {
    auto* library =
        new torch::Library(torch::Library::IMPL, "c10d", c10::DispatchKey::BackendSelect, "otelprof", 0);
    bool has_any = false;
    for (const auto& [name, kind] : kOps) {
      const auto op = c10::Dispatcher::singleton().findSchema({std::string("c10d::") + name, ""});
      if (op && op->schema().argumentIndexWithName("process_group") &&
          !op->hasKernelForDispatchKey(c10::DispatchKey::BackendSelect)) {
        library->impl(
            name, torch::CppFunction::makeFromBoxedFunctor(std::make_unique<Observer>(kind, op->schema())));
        has_any = true;
      }
    }
    return has_any;
  }();
  return is_watched;
} catch (const std::exception&) {
  return false;
}

// Only torch's CUDA library has this function.
void read_flight_recorder(void (*take)(void* context, const char* json), void* context) try {
  void* library = dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
  if (void* dump =
          library != nullptr ? dlsym(library, "_ZN4c10d20dump_nccl_trace_jsonB5cxx11Ebb") : nullptr) {
    take(
        context,
        reinterpret_cast<std::string (*)(bool with_collectives, bool only_active)>(dump)(true, true).c_str());
  }
} catch (const std::exception&) {
  return;
}

}  // namespace probe
#else
bool probe::watch_collectives() { return false; }
void probe::read_flight_recorder(void (* /*take*/)(void*, const char*), void* /*context*/) {}
#endif
