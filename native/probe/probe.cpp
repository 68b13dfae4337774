// Observes torch's ranges, and attaches the probe to the core.
#include "probe.h"

#include <ATen/core/Tensor.h>
#include <ATen/ops/is_same_size_ops.h>
#include <ATen/record_function.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <pthread.h>

#include <mutex>
#include <utility>

namespace probe {

OtelprofCore core;

namespace {

std::unique_ptr<at::ObserverContext> begin_op(const at::RecordFunction& op) {
  core.begin_op(token_of(op), op.name(), op.isAsync());
  return nullptr;
}

void end_op(const at::RecordFunction& op, at::ObserverContext* /*unused*/) { core.end_op(token_of(op)); }

std::unique_ptr<at::ObserverContext> begin_user_range(const at::RecordFunction& range) {
  core.begin_user_range(token_of(range), range.name(), range.isAsync());
  return nullptr;
}

void end_user_range(const at::RecordFunction& range, at::ObserverContext* /*unused*/) {
  core.end_user_range(token_of(range), range.name());
}

// Switching is cheap, and safe from any thread. It removes the callback, and does not just disable it,
// because autograd copies the whole list twice for each node.
class Callback {
 public:
  explicit Callback(const at::RecordFunctionCallback& callback) : callback_(callback) {}

  void enable(bool on) {
    if (on && handle_ == at::INVALID_CALLBACK_HANDLE) {
      handle_ = at::addGlobalCallback(callback_);
    } else if (!on && handle_ != at::INVALID_CALLBACK_HANDLE) {
      at::removeCallback(std::exchange(handle_, at::INVALID_CALLBACK_HANDLE));
    }
  }

 private:
  at::RecordFunctionCallback callback_;
  at::CallbackHandle handle_ = at::INVALID_CALLBACK_HANDLE;
};

// With each copy of the list, torch rebuilds a table for every scope that has a callback. So the scopes
// of its mobile and static runtimes are left out. The ops that those run are still seen.
std::unordered_set<at::RecordScope> op_scopes(std::unordered_set<at::RecordScope> scopes = {}) {
  scopes.insert(
      {at::RecordScope::FUNCTION, at::RecordScope::BACKWARD_FUNCTION, at::RecordScope::TORCHSCRIPT_FUNCTION});
  return scopes;
}

// Guards `observed` and the callbacks' handles.
std::mutex switching;
OtelprofObserve observed = kOtelprofObserveNothing;
// Set in a forked child until `may_observe` has tried torch's lock.
bool lock_untried = false;
bool lock_held = false;

void set_callbacks(OtelprofObserve what) {
  static Callback user_ranges(
      at::RecordFunctionCallback(begin_user_range, end_user_range).scopes({at::RecordScope::USER_SCOPE}));
  static Callback ops(at::RecordFunctionCallback(begin_op, end_op).scopes(op_scopes()));
  // Registered last, so it runs after the callback that begins the range.
  static Callback inputs(at::RecordFunctionCallback(describe).needsInputs(true).scopes(
      op_scopes({at::RecordScope::USER_SCOPE})));
  user_ranges.enable(what >= kOtelprofObserveUserRanges);
  ops.enable(what >= kOtelprofObserveOps);
  inputs.enable(what >= kOtelprofObserveOpsInDepth);
}

void observe(OtelprofObserve what) {
  const std::scoped_lock lock(switching);
  observed = what;
  watch_allocator(what);
  set_callbacks(what);
}

// Threads copy torch's list of callbacks under a lock. Copying a list that is not empty calls malloc, which
// blocks for as long as a fork takes, so the child would often inherit that lock held. The list is therefore
// empty during a fork, and the child starts with no callback to remove.
void before_fork() {
  switching.lock();
  if (observed >= kOtelprofObserveUserRanges) {
    set_callbacks(kOtelprofObserveNothing);
    // Catch up with the switch now, so that the child's first op needs no lock to do so.
    at::getStepCallbacksUnlessEmpty(at::RecordScope::FUNCTION);
  }
}

void after_fork_in_parent() {
  set_callbacks(observed);
  switching.unlock();
}

void after_fork_in_child() {
  observed = kOtelprofObserveNothing;
  watch_allocator(observed);
  lock_untried = !lock_held;
  switching.unlock();
}

// Another thread may still have held the lock during the fork. A spare thread tries to take it, so that only
// that thread hangs if so.
bool may_observe() {
  if (std::exchange(lock_untried, false)) {
    const auto take_lock = [](void*) -> void* {
      at::hasGlobalCallbacks();
      return nullptr;
    };
    timespec deadline{};
    clock_gettime(CLOCK_REALTIME, &deadline);
    deadline.tv_sec += 2;
    pthread_t thread{};
    lock_held = pthread_create(&thread, nullptr, take_lock, nullptr) != 0 ||
                pthread_timedjoin_np(thread, nullptr, &deadline) != 0;
  }
  return !lock_held;
}

// The op does nothing, and the thread's own profilers and modes do not see it.
void calibrate(int ops) try {
  const c10::impl::ForceDispatchKeyGuard plain_dispatch({}, c10::default_excluded_set);
  const at::Tensor empty = at::detail::make_tensor<c10::TensorImpl>(
      c10::DispatchKeySet(c10::DispatchKey::CPU), caffe2::TypeMeta::Make<float>(), c10::Device(c10::kCPU));
  // NOLINTNEXTLINE(performance-unnecessary-copy-initialization): the next statement changes the original
  const at::RecordFunctionTLS profilers = at::get_record_function_tls_();
  at::set_record_function_tls_({});
  for (int op = 0; op < ops; ++op) {
    at::_ops::is_same_size::call(empty, empty);
  }
  at::set_record_function_tls_(profilers);
} catch (const std::exception&) {
  return;
}

const void* dispatch_state() { return &c10::impl::raw_local_dispatch_key_set; }

// Autograd's kernels exclude this key for as long as the kernel below them runs. The owner writes
// the word while we read it; a stale answer costs one sample.
bool is_inside_op(const void* state) {
  c10::impl::PODLocalDispatchKeySet keys{};
  keys.excluded_ = __atomic_load_n(&static_cast<const c10::impl::PODLocalDispatchKeySet*>(state)->excluded_,
                                   __ATOMIC_RELAXED);
  return keys.excluded().has(c10::DispatchKey::ADInplaceOrView);
}

}  // namespace
}  // namespace probe

__attribute__((visibility("default"))) const OtelprofProbe* otelprof_attach(const OtelprofCore* offered) {
  using namespace probe;
  if (offered->version != kOtelprofApiVersion) {
    return nullptr;
  }
  static const OtelprofProbe table = [offered] {
    core = *offered;
    pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child);
    return OtelprofProbe{may_observe,       observe,
                         calibrate,         dispatch_state,
                         is_inside_op,      read_device_memory,
                         current_stream,    watch_device_allocator,
                         watch_collectives, read_flight_recorder};
  }();
  return &table;
}
