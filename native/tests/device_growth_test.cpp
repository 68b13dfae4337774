#include "schedule/device_growth.h"

#include <doctest/doctest.h>

#include <functional>
#include <random>
#include <vector>

namespace otelprof::testing {
namespace {

// The steps after which deep steps are asked for, on a device of 80,000 MiB.
std::vector<uint64_t> requests_among(uint64_t steps, const std::function<uint64_t(uint64_t)>& mebibytes_at) {
  DeviceGrowth growth;
  std::vector<uint64_t> requests;
  for (uint64_t step = 0; step < steps; ++step) {
    const uint64_t held = mebibytes_at(step) << 20U;
    if (growth.add({.allocated = held, .peak = held, .capacity = uint64_t{80'000} << 20U})) {
      requests.push_back(step);
    }
  }
  return requests;
}

TEST_CASE("a device's memory that only varies, or jumps once, asks for no deep steps") {
  std::minstd_rand random(1);
  CHECK(requests_among(100'000, [&](uint64_t) { return 1000 + (random() % 2000); }).empty());
  CHECK(requests_among(1000, [](uint64_t step) { return step < 500 ? 1000 : 40'000; }).empty());
}

TEST_CASE("a leak asks for deep steps before it fills the device, and only a few times") {
  for (const uint64_t per_step : {1, 100, 8000}) {
    const uint64_t until_full = 79'000 / per_step;
    const std::vector<uint64_t> requests = requests_among(
        50 + until_full, [&](uint64_t step) { return 1000 + (step > 50 ? (step - 50) * per_step : 0); });
    REQUIRE(!requests.empty());
    CHECK(requests.front() < 50 + (until_full / 2));
    CHECK(requests.size() < 5);
  }
}

}  // namespace
}  // namespace otelprof::testing
