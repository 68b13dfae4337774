#include "sources/cupti/library.h"

#include <dlfcn.h>

#include <cstdlib>

namespace otelprof::cupti {
namespace {

void* already_loaded(const char* name) { return dlopen(name, RTLD_NOW | RTLD_NOLOAD); }

template <class Function>
void find(void* library, const char* name, Function& function, bool needed) {
  function = reinterpret_cast<Function>(dlsym(library, name));
  if (function == nullptr && needed) {
    throw Unavailable("unsupported", std::string("this release of CUDA has no ") + name);
  }
}

// CUDA 12 counts its interface from 18, and CUDA 13 from 130000.
bool is_known(uint32_t version) { return (version >= 18 && version < 100) || version / 10'000 == 13; }

}  // namespace

#define OTELPROF_NEED(name, ...) find(handle, #name, loaded.name, true);
#define OTELPROF_WANT(name, ...) find(handle, #name, loaded.name, false);

Library Library::load() {
  for (const char* variable : {"CUDA_INJECTION64_PATH", "KINETO_USE_DAEMON"}) {
    if (std::getenv(variable) != nullptr) {  // NOLINT(concurrency-mt-unsafe)
      throw Unavailable("taken",
                        std::string(variable) + " is set, so another profiler, such as Nsight, needs CUPTI");
    }
  }
  void* handle = already_loaded("libcupti.so.13");
  handle = handle != nullptr ? handle : already_loaded("libcupti.so.12");
  if (handle == nullptr) {
    throw Unavailable("absent", "torch has not loaded the CUPTI of CUDA 12 or 13");
  }
  Library loaded;
  OTELPROF_CUPTI_FUNCTIONS(OTELPROF_NEED)
  OTELPROF_NEWER_CUPTI_FUNCTIONS(OTELPROF_WANT)
  uint32_t version = 0;
  loaded.check(loaded.cuptiGetVersion(&version), "give its version");
  if (!is_known(version)) {
    throw Unavailable("unsupported",
                      "CUPTI's version, " + std::to_string(version) + ", is unknown to otelprof");
  }
  return loaded;
}

void Library::check(Result result, std::string_view doing) const {
  if (result != kSuccess) {
    const char* name = nullptr;
    cuptiGetResultString(result, &name);
    throw Unavailable("failed", "CUPTI could not " + std::string(doing) + " (" +
                                    (name != nullptr ? name : std::to_string(result)) + ")");
  }
}

bool Library::has_subscriber() const {
  void* subscriber = nullptr;
  const Result result = cuptiSubscribe(&subscriber, [] {}, nullptr);
  if (result != kMultipleSubscribers) {
    check(result, "start");
    check(cuptiUnsubscribe(subscriber), "let go of its subscription");
  }
  return result == kMultipleSubscribers;
}

Unavailable Library::taken() { return {"taken", "another profiler, such as Nsight, holds CUPTI"}; }

Driver Driver::load() {
  void* handle = already_loaded("libcuda.so.1");
  if (handle == nullptr) {
    throw Unavailable("absent", "NVIDIA's driver is not loaded");
  }
  Driver loaded;
  OTELPROF_DRIVER_FUNCTIONS(OTELPROF_NEED)
  return loaded;
}

}  // namespace otelprof::cupti
