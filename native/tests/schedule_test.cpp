#include <doctest/doctest.h>

#include <cmath>
#include <deque>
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
    // The early steps may have been cut short, and one more is then tried.
    const auto deep_steps = [&](Keep keep) {
      return std::ranges::count_if(
          job.plans, [&](const Plan& plan) { return plan.keep == keep && plan.level == Level::Deep; });
    };
    CHECK(deep_steps(Keep::No) <= 1);
    return deep_steps(Keep::Periodic);
  };
  CHECK_EQ(deep_steps_in_ten_minutes(10_ms), 16);
  CHECK_EQ(deep_steps_in_ten_minutes(280_ms), 4);
}

// Drives a planner alone. As in a live job, it hears of each step only after some later ones have begun.
class Shapes {
 public:
  struct Work {
    StepShape shape;
    Nanos time = 1_ms;
  };

  // Gives the shapes of the steps that were deep only for their shape.
  std::vector<StepShape> run(int steps, const std::function<Work(uint64_t)>& work_of) {
    std::vector<StepShape> extra;
    for (; steps-- > 0; ++number_) {
      const Plan plan = planner_.plan("infer", Origin::Marked, number_, number_);
      const Work work = work_of(static_cast<uint64_t>(number_));
      const bool is_deep = plan.level == Level::Deep;
      const Nanos cost = is_deep ? deep_cost : 0;
      if (is_deep && plan.keep == Keep::No) {
        extra.push_back(work.shape);
        spent += cost;
      }
      // Level `steps` alone takes the routine part of the budget.
      unreported_.push_back({.name = "infer",
                             .plan = plan,
                             .origin = Origin::Marked,
                             .first = number_ == 0,
                             .start = now,
                             .wall = work.time + cost,
                             .fixed_cost = work.time / 200,
                             .op_cost = cost,
                             .number = number_,
                             .shape = work.shape,
                             .is_deep = is_deep && !is_cut_short});
      now += work.time + cost;
      if (unreported_.size() > 3) {
        planner_.add_step(unreported_.front());
        unreported_.pop_front();
      }
    }
    return extra;
  }

  Nanos deep_cost = 100 * kMicrosecond;
  bool is_cut_short = false;
  Nanos now = kSecond;
  Nanos spent = 0;

 private:
  Planner planner_{ScheduleOptions{}};
  std::deque<StepCost> unreported_;
  int64_t number_ = 0;
};

Shapes::Work of_size(uint64_t size) { return {{.size = static_cast<int64_t>(size)}}; }

TEST_CASE("a context that has grown soon gets a deep step, and then no more") {
  const auto growing = [](uint64_t number) { return of_size(std::min<uint64_t>(number + 1, 128)); };
  Shapes job;
  const std::vector<StepShape> extra = job.run(200, growing);
  REQUIRE((!extra.empty() && extra.size() <= 5));
  CHECK(extra.back().is_like({.size = 128}));
  CHECK(job.run(10'000, growing).empty());
}

TEST_CASE("the kind of step that takes most of the time gets a deep step, however rare it is") {
  constexpr StepShape kRollout{.kind = {.no_grad_passes = 4}};
  for (const uint64_t period : {4, 5, 16, 30}) {
    const auto work_of = [&](uint64_t number) {
      return number % period == 3 ? Shapes::Work{kRollout, 100_ms} : Shapes::Work{};
    };
    Shapes job;
    const std::vector<StepShape> extra = job.run(150, work_of);
    CHECK_EQ(std::ranges::count(extra, kRollout), 1);
    CHECK(extra.size() <= 10);
    CHECK(job.run(2000, work_of).empty());
  }
}

TEST_CASE("a kind that takes little of the time, or a single long step, gets no deep step") {
  const auto work_of = [](uint64_t number) {
    return number == 500 ? Shapes::Work{{.size = 999}, kSecond}
                         : of_size(number % 4 == 3 && number > 600 ? 100 : 1);
  };
  CHECK(Shapes().run(5000, work_of).empty());
}

TEST_CASE("sizes that merely vary get few deep steps") {
  CHECK(
      Shapes().run(20'000, [](uint64_t number) { return of_size(100 + (scramble(~number) % 100)); }).empty());
  Shapes job;
  const auto widely = [](uint64_t number) { return of_size(uint64_t{1} << (scramble(~number) % 13)); };
  CHECK(job.run(20'000, widely).size() <= 16);
  CHECK(job.run(20'000, widely).size() <= 2);
}

TEST_CASE("attempts that keep missing become rare") {
  const auto work_of = [](uint64_t number) {
    const bool is_long = scramble(~number) % 20 == 0;
    return is_long ? Shapes::Work{{.kind = {.model = number}}, 40_ms} : Shapes::Work{};
  };
  CHECK(Shapes().run(50'000, work_of).size() <= 200);
}

TEST_CASE("a shape that is too costly to record whole is tried once") {
  Shapes job;
  job.is_cut_short = true;
  CHECK_EQ(job.run(5000, [](uint64_t) { return of_size(8); }).size(), 1);
}

TEST_CASE("deep steps for new shapes keep within the budget") {
  Shapes job;
  job.deep_cost = 50_ms;
  const auto ever_new = [](uint64_t number) { return Shapes::Work{{.kind = {.model = number / 20}}}; };
  CHECK(job.run(100'000, ever_new).size() > 3);
  CHECK(job.spent < job.now / 100);
}

TEST_CASE("the size of a step's inputs reaches the planner") {
  Job job;
  const auto deep_steps_with = [&](int64_t size) {
    job.steps(100, [&] {
      job.emit(ModelCall{.module = 1, .with_grad = true, .dimensions = 1, .sizes = {size}});
      job.emit(ModelReturn{});
    });
    return std::ranges::count(std::span(job.plans).last(100), Level::Deep, &Plan::level);
  };
  CHECK_EQ(deep_steps_with(8), Planner::kEarlySteps - 1);
  CHECK_EQ(deep_steps_with(16), 0);
  CHECK_EQ(deep_steps_with(17), 1);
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
