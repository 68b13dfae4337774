// The least that any observer of torch's ops can cost: callbacks that do nothing.
#include <ATen/record_function.h>

extern "C" uint64_t add_callbacks() {
  return at::addGlobalCallback(at::RecordFunctionCallback(
      [](const at::RecordFunction&) -> std::unique_ptr<at::ObserverContext> { return nullptr; },
      [](const at::RecordFunction&, at::ObserverContext*) {}));
}

extern "C" void remove_callbacks(uint64_t handle) { at::removeCallback(handle); }
