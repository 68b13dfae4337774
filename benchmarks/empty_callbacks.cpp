// The floor for any observer of torch's ops: callbacks that do nothing.
#include <ATen/record_function.h>

extern "C" void add_callbacks() {
  at::addGlobalCallback(at::RecordFunctionCallback(
      [](const at::RecordFunction&) -> std::unique_ptr<at::ObserverContext> { return nullptr; },
      [](const at::RecordFunction&, at::ObserverContext*) {}));
}
