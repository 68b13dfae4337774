#include <doctest/doctest.h>

#include <cmath>
#include <numeric>
#include <span>

#include "base/hash.h"
#include "tests/job.h"

namespace otelprof::testing {
namespace {

// Steps of 2 ms with 200 ops. Each recorded op really costs `nanos_per_op`. Gives the total of that.
Nanos run_launch_bound(Job& job, int steps, Nanos nanos_per_op) {
  Nanos cost = 0;
  while (steps-- > 0) {
    for (int op = 0; op < 200; ++op) {
      const Nanos added = job.level == Level::Steps ? 0 : nanos_per_op;
      job.op("aten::add", (10 * kMicrosecond) + added);
      cost += added;
    }
    job.end_step();
  }
  return cost;
}

TEST_CASE("recording spends a good part of the budget and no more") {
  for (const double budget : {0.04, 0.08}) {
    Job job({.budget = budget});
    const auto cost = static_cast<double>(run_launch_bound(job, 10'000, 500));
    const double allowed = budget * static_cast<double>(job.now);
    CHECK((cost > allowed / 10 && cost < allowed));
    job.finish();
    CHECK_EQ(static_cast<double>(job.converter.totals().overhead), cost);
  }
}

TEST_CASE("recording keeps to its share where noise hides its cost") {
  constexpr Nanos kPerOp = 500;
  Job job;
  Nanos cost = 0;
  for (uint64_t step = 0; step < 2000; ++step) {
    job.spend(10_ms + static_cast<Nanos>(scramble(~step) % 5_ms));
    cost += run_launch_bound(job, 1, kPerOp);
  }
  const double share = static_cast<double>(cost) / static_cast<double>(job.now);
  CHECK((share > 0.001 && share < 0.004));
  job.finish();
  CHECK_EQ(job.converter.totals().overhead, cost);
}

TEST_CASE("steps are lean while their fixed cost leaves no room for ops, and not for one costly step") {
  Job job;
  const auto share_lean = [&](int steps, Nanos fixed_cost) {
    job.steps(steps, [&] { job.emit(OwnTime{.fixed = fixed_cost}); });
    return static_cast<double>(std::ranges::count(std::span(job.plans).last(steps), true, &Plan::is_lean)) /
           steps;
  };
  CHECK_EQ(share_lean(20, 100 * kMicrosecond), 0);
  share_lean(1, 500_ms);
  CHECK_EQ(share_lean(20, 100 * kMicrosecond), 0);
  CHECK(share_lean(200, 1_ms) > 0.9);
  share_lean(600, 100 * kMicrosecond);
  CHECK_EQ(share_lean(100, 100 * kMicrosecond), 0);
}

TEST_CASE("periodic steps are deep less often where that costs much") {
  const auto deep_steps_in_ten_minutes = [](Nanos cost) {
    Job job;
    job.steps(8600, [&] {
      if (job.level == Level::Deep) {
        job.emit(OwnTime{.of_ops = cost});
      }
    });
    CHECK_EQ(std::ranges::count(job.plans, Keep::Periodic, &Plan::keep), 16);
    return std::ranges::count(job.plans, Level::Deep, &Plan::level) - (Planner::kEarlySteps - 1);
  };
  CHECK_EQ(deep_steps_in_ten_minutes(10_ms), 16);
  CHECK_EQ(deep_steps_in_ten_minutes(280_ms), 4);
}

TEST_CASE("calls that were only counted give a step the same figures as recorded ones") {
  const auto run = [](bool is_lean) {
    Job job;
    job.steps(20, [&] {
      for (int call = 0; call < 50; ++call) {
        const bool is_recorded = !is_lean || call < 2;
        if (is_recorded) {
          job.emit(ModelCall{.module = 1, .with_grad = false, .dimensions = 1, .sizes = {8}});
        }
        job.is_in_repeated_call = !is_recorded;
        job.spend(100 * kMicrosecond);
        job.is_in_repeated_call = false;
        if (is_recorded) {
          job.emit(ModelReturn{});
        }
      }
      if (is_lean) {
        job.emit(RepeatedCalls{.count = 48});
      }
    });
    job.finish();
    return job.converter.take_rows().text;
  };
  CHECK_EQ(run(true), run(false));
}

TEST_CASE("a job with few ops has every step recorded") {
  Job job;
  job.steps(100);
  const StepTotals& totals = job.finish();
  CHECK(std::reduce(totals.sampled.begin(), totals.sampled.end()) >= 97);
}

TEST_CASE("a step that overspends stops recording") {
  Job job;
  for (int op = 0; op < 1'000'000; ++op) {
    job.op("aten::add", kMicrosecond);
  }
  CHECK_EQ(job.level, Level::Steps);
  job.end_step();
  CHECK(job.finish().ops.series.empty());
  CHECK(job.converter.totals().overhead < 110_ms);
}

TEST_CASE("ranks share their periodic steps about one in 30 s") {
  std::array<std::vector<size_t>, 2> kept;
  for (size_t rank = 0; rank < 2; ++rank) {
    Job job;
    job.steps(3000, [&] { job.spend(static_cast<Nanos>(rank) * 3_ms); });
    for (size_t number = 0; number < job.plans.size(); ++number) {
      if (job.plans[number].keep == Keep::Periodic) {
        kept[rank].push_back(number);
      }
    }
  }
  CHECK((kept[0] == std::vector<size_t>{512, 1024, 1536, 2048, 2560}));
  CHECK(kept[0] == kept[1]);
}

TEST_CASE("buckets show a change of 20 percent") {
  const std::vector<Nanos>& bounds = duration_buckets();
  CHECK_EQ(bounds.front(), 100 * kMicrosecond);
  CHECK_EQ(bounds.back(), 600 * kSecond);
  for (size_t at = 1; at < bounds.size(); ++at) {
    CHECK((bounds[at] > bounds[at - 1] && 5 * bounds[at] <= 6 * bounds[at - 1]));
  }
}

}  // namespace
}  // namespace otelprof::testing
