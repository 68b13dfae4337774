// The floor for any observer of torch's ops: callbacks that do nothing.
#include <ATen/record_function.h>

extern "C" void set_enabled(bool enabled) {
  static at::CallbackHandle handle = at::INVALID_CALLBACK_HANDLE;
  if (enabled) {
    handle = at::addGlobalCallback(at::RecordFunctionCallback(
        [](const at::RecordFunction&) -> std::unique_ptr<at::ObserverContext> { return nullptr; },
        [](const at::RecordFunction&, at::ObserverContext*) {}));
  } else {
    at::removeCallback(handle);
  }
}
