// CUPTI and the driver, from the copies that torch has loaded. A second copy of CUPTI would collide with
// torch's. Neither is ever closed or finalised.
#pragma once

#include <stdexcept>
#include <string>
#include <string_view>

#include "sources/cupti/abi.h"

namespace otelprof::cupti {

// `reason` is a metric label, and the message is for the user.
struct Unavailable : std::runtime_error {
  Unavailable(std::string_view reason, const std::string& message)
      : std::runtime_error(message), reason(reason) {}
  std::string_view reason;
};

#define OTELPROF_DECLARE(name, ...) Result (*name)(__VA_ARGS__) = nullptr;

// Both throw `Unavailable` from `load`.
struct Library {
  static Library load();
  // Throws `Unavailable` for any result but success.
  void check(Result result, std::string_view doing) const;
  // Whether some tool has subscribed. We hold no subscription ourselves: it would shut Kineto out for good.
  [[nodiscard]] bool has_subscriber() const;
  static Unavailable taken();

  OTELPROF_CUPTI_FUNCTIONS(OTELPROF_DECLARE)
  OTELPROF_NEWER_CUPTI_FUNCTIONS(OTELPROF_DECLARE)
};

struct Driver {
  static Driver load();

  OTELPROF_DRIVER_FUNCTIONS(OTELPROF_DECLARE)
};

#undef OTELPROF_DECLARE

}  // namespace otelprof::cupti
