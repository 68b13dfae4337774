#include "totals/totals.h"

#include <doctest/doctest.h>

namespace otelprof::testing {
namespace {

TEST_CASE("totals that are cut down keep every count, and the details of the costliest step names") {
  Totals totals;
  for (const auto& [name, seconds] : {std::pair{"brief", 1}, {"long", 9}, {"middling", 5}}) {
    StepTotals& each = totals.steps[name];
    each.steps = 3;
    each.histogram.sum = seconds * kSecond;
    each.functions["main"] = seconds * kSecond;
  }
  CHECK(!totals.keep_details_of(3));
  CHECK(totals.keep_details_of(1));
  for (const auto& entry : totals.steps) {
    CHECK(entry.second.steps == 3);
    CHECK(entry.second.functions.empty() == (entry.first != "long"));
  }
}

}  // namespace
}  // namespace otelprof::testing
