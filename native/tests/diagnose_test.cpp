#include <doctest/doctest.h>

#include <random>
#include <tuple>

#include "tests/job.h"

namespace otelprof::testing {
namespace {

// The one slow step among usual ones.
Incident slow_step(Job& job, const Job::Body& extra) {
  job.steps(30);
  job.step(extra);
  job.steps(5);
  job.finish();
  REQUIRE_EQ(job.incidents.size(), 1U);
  CHECK_EQ(job.incidents[0].number, 30);
  CHECK(static_cast<bool>(job.incidents[0].trace));
  return job.incidents[0];
}

TEST_CASE("each fault in 400 steps gets its cause at every level") {
  for (const ScheduleOptions schedule :
       {ScheduleOptions{}, ScheduleOptions{.budget = 1e-9}, ScheduleOptions{.level = Level::Steps},
        ScheduleOptions{.level = Level::Ops}}) {
    Job job(schedule);
    const std::vector<std::pair<std::string_view, Job::Body>> faults{
        {"data", [&] { job.range(Kind::Annotation, Job::kLoader, 300_ms); }},
        {"gc", [&] { job.range(Kind::Phase, "gc", 300_ms); }},
        {"op", [&] { job.op("aten::mm", 300_ms); }},
        {"compile", [&] { job.range(Kind::Phase, "compile", 300_ms); }},
        {"code", [&] { job.spend(300_ms, "train.py:42"); }}};
    for (const auto& [cause, fault] : faults) {
      job.steps(70);
      job.step(fault);
    }
    job.steps(45);
    CHECK_EQ(job.finish().steps, 400U);
    REQUIRE_EQ(job.incidents.size(), faults.size());
    for (size_t at = 0; at < faults.size(); ++at) {
      CHECK_EQ(job.incidents[at].cause, faults[at].first);
    }
    CHECK(job.incidents.back().explanation.ends_with("at train.py:42 in main"));
  }
}

TEST_CASE("the explanation has the figures") {
  Job job;
  CHECK_EQ(slow_step(job, [&] { job.range(Kind::Annotation, Job::kLoader, 342_ms); }).explanation,
           "412 ms against a usual 70 ms; waited 344 ms for the DataLoader, at train.py:1 in main");
}

TEST_CASE("a recorded op is named") {
  Job job({.level = Level::Ops});
  CHECK_EQ(slow_step(job, [&] { job.op("aten::mm", 2000_ms); }).explanation,
           "2.1 s against a usual 70 ms; aten::mm took 2.0 s, against a usual 20 ms");
}

TEST_CASE("unrecorded time is not blamed on the ops that follow") {
  Job job({.budget = 1e-9});
  const Incident incident = slow_step(job, [&] { job.op("aten::sort", 500_ms); });
  CHECK(incident.explanation.ends_with("in an op called at model.py:7 in main"));
}

TEST_CASE("an overdue step records its remaining ops") {
  Job job({.budget = 1e-9});
  const Incident incident = slow_step(job, [&] {
    CHECK_EQ(job.level, Level::Steps);
    for (int call = 0; call < 100; ++call) {
      job.op("aten::sort", 10_ms);
    }
  });
  CHECK(incident.explanation.find("aten::sort took 8") != std::string::npos);
}

TEST_CASE("time that nothing accounts for is unknown") {
  Job job({.level = Level::Ops});
  const Incident incident = slow_step(job, [&] {
    job.range(Kind::Phase, "gc", 100_ms);
    job.op("aten::mm", 100_ms);
    job.spend(100_ms, "train.py:2");
  });
  CHECK_EQ(incident.cause, "unknown");
}

TEST_CASE("a delay that is over before its step is overdue is blamed, and not the usual work after it") {
  Job job({.level = Level::Steps}, {.slow_factor = 1.2});
  CHECK(slow_step(job, [&] { job.spend(50_ms, "train.py:2"); }).explanation.ends_with("train.py:2 in main"));
}

TEST_CASE("a wait for the gpu is known by its call and not by a name") {
  for (const bool calls_cuda : {true, false}) {
    Job job;
    job.library_frames = {{std::make_shared<PythonFunction>(PythonFunction{"locks.py", "synchronize"}), 9}};
    const auto wait = [&] {
      job.spend(300_ms, "train.py:2");
      job.emit(DeviceWait{calls_cuda ? 300_ms : 0, false});
    };
    CHECK_EQ(slow_step(job, wait).cause, std::string(calls_cuda ? "gpu" : "code"));
  }
}

TEST_CASE("the worst slow step outlives many lesser ones, and all their time is added up") {
  Job job;
  job.steps(20);
  job.step([&] { job.spend(10'000_ms); });
  for (int each = 0; each < 150; ++each) {
    job.steps(19);
    job.step([&] { job.spend(100_ms); });
  }
  CHECK(static_cast<double>(job.finish().lost.at("code")) == doctest::Approx(25'000_ms).epsilon(0.01));
  CHECK(job.converter.totals().incidents.front().number == 20);
}

TEST_CASE("time in a gradient hook is its line's, and not its autograd node's") {
  Job job({.level = Level::Ops});
  const auto backward = [&](Nanos hook) {
    job.range(Kind::Phase, "backward", [&] {
      job.range(Kind::Op, "autograd::engine::evaluate_function: AddmmBackward0",
                [&] { job.spend(hook, "train.py:4", true); });
    });
  };
  job.steps(30, [&] { backward(0); });
  job.step([&] { backward(300_ms); });
  job.finish();
  const Incident& incident = job.incidents.at(0);
  CHECK(incident.cause == "code");
  CHECK(incident.site == Site{"train.py", 4, "main"});
}

TEST_CASE("a retry of the allocator explains only its own time") {
  for (const Nanos retry : {2_ms, 290_ms}) {
    Job job;
    job.emit(DeviceMemory{.device = {"cuda", 0}});
    const Incident incident = slow_step(job, [&] {
      job.spend(300_ms, "train.py:4");
      job.emit(DeviceWait{retry, true});
      job.emit(DeviceMemory{.device = {"cuda", 0}, .retries = 1});
    });
    CHECK(incident.cause == std::string(retry > 100_ms ? "memory" : "code"));
  }
}

TEST_CASE("waiting for the last reduction is collective") {
  Job job;
  const auto step = [&](Nanos wait) {
    job.range(Kind::Phase, "backward", [&] {
      const uint64_t first = job.open(Kind::Annotation, "gloo:all_reduce", true);
      job.spend(30_ms);
      job.close(first);
      job.spend(10_ms);
      const uint64_t last = job.open(Kind::Annotation, "gloo:all_reduce", true);
      job.spend(wait / 2);
      job.range(Kind::Phase, "gc", 0);
      job.spend(wait / 2);
      job.close(last);
    });
    job.end_step();
  };
  for (int usual = 0; usual < 20; ++usual) {
    step(1_ms);
  }
  step(300_ms);
  CHECK_EQ(job.finish().phases[index(Phase::Collective)], 320_ms);
  CHECK_EQ(job.incidents.at(0).explanation,
           "340 ms against a usual 41 ms; waited 300 ms for other ranks in gloo:all_reduce");
}

TEST_CASE("what happens in a second optimizer explains its step") {
  const std::vector<std::pair<std::string, std::function<void(Job&)>>> faults{
      {"at optimizer.py:9 in main", [](Job& job) { job.spend(900_ms, "optimizer.py:9"); }},
      {"for other ranks in gloo:broadcast",
       [](Job& job) { job.range(Kind::Annotation, "gloo:broadcast", 900_ms); }},
      {"because of a new shape", [](Job& job) {
         job.range(Kind::Phase, "compile", [&] {
           job.emit(RangeNote{}, "of a new shape");
           job.spend(900_ms);
         });
       }}};
  for (const auto& [ending, fault] : faults) {
    Job job({.level = Level::Steps});
    for (int number = 0; number < 30; ++number) {
      job.step();
      job.range(Kind::Annotation, "Optimizer.step#Adam.step",
                [&, &fault = fault] { number == 25 ? fault(job) : job.spend(1_ms); });
      job.extend_step();
    }
    CHECK_EQ(job.finish().steps, 30U);
    REQUIRE_EQ(job.incidents.size(), 1U);
    INFO(job.incidents[0].explanation);
    CHECK(job.incidents[0].explanation.ends_with(ending));
  }
}

TEST_CASE("a step must be 20 ms over") {
  Job job;
  for (const Nanos time : {1_ms, 1_ms, 1_ms, 1_ms, 1_ms, 1_ms, 1_ms, 1_ms, 1_ms, 1_ms, 1_ms, 20_ms, 23_ms}) {
    job.spend(time);
    job.end_step();
  }
  job.finish();
  CHECK_EQ(job.incidents.size(), 1U);
  CHECK_EQ(job.incidents[0].duration, 23_ms);
}

TEST_CASE("a lasting change becomes the baseline") {
  Job job;
  job.steps(200);
  job.steps(200, [&] { job.spend(200_ms); });
  job.step([&] { job.spend(900_ms); });
  job.finish();
  CHECK_EQ(job.incidents.size(), 9U);
  CHECK(job.incidents.back().explanation.starts_with("970 ms against a usual 270 ms"));
}

TEST_CASE("lengths that vary by nature are seldom slow") {
  Job job;
  std::mt19937 random(0);
  std::lognormal_distribution<double> length(5, 1);
  job.steps(1000, [&] { job.op("aten::mm", static_cast<Nanos>(length(random) * kMillisecond)); });
  job.finish();
  CHECK(job.incidents.size() < 20);
}

TEST_CASE("a few noisy steps do not hide a wait") {
  for (const auto& [cause, kind, name] :
       {std::tuple{"data", Kind::Annotation, Job::kLoader}, std::tuple{"gc", Kind::Phase, "gc"},
        std::tuple{"compile", Kind::Phase, "compile"},
        std::tuple{"collective", Kind::Annotation, "gloo:barrier"}}) {
    Job job;
    job.steps(2);
    job.steps(5, [&] { job.op("aten::mm", 200_ms); });
    job.steps(23);
    job.step([&job, kind = kind, name = name] { job.range(kind, name, 300_ms); });
    // As long as that, but the job's computing has varied so much before.
    job.step([&] { job.op("aten::mm", 300_ms); });
    job.finish();
    CHECK_EQ(job.incidents.size(), 1U);
    CHECK_EQ(job.incidents[0].number, 30);
    CHECK_EQ(job.incidents[0].cause, cause);
  }
}

TEST_CASE("a wait that comes often is usual") {
  Job job;
  for (int round = 0; round < 50; ++round) {
    job.steps(3);
    job.step([&] { job.range(Kind::Annotation, Job::kLoader, 300_ms); });
  }
  job.finish();
  CHECK(job.incidents.size() < 3);
}

TEST_CASE("slow steps are all counted but do not flood the backend") {
  Job job;
  for (int round = 0; round < 100; ++round) {
    job.steps(30);
    job.step([&] { job.range(Kind::Annotation, Job::kLoader, 100_ms); });
  }
  CHECK_EQ(job.finish().slow.at("data"), 100U);
  const auto limited = job.converter.losses().counts().at({"traces", "rate_limited"});
  CHECK(limited > 50);
  CHECK_EQ(std::ranges::count_if(job.incidents, [](const Incident& each) { return !each.trace; }),
           static_cast<ptrdiff_t>(limited));
}

TEST_CASE("an after slow step triggers no other") {
  Job job;
  job.steps(30);
  job.steps(2, [&] { job.spend(300_ms); });
  job.steps(5);
  job.steps(1, [&] { job.spend(900_ms); });
  job.steps(4);
  const auto after_slow = std::ranges::find(job.plans, Keep::AfterSlow, &Plan::keep);
  CHECK_EQ(after_slow->level, Level::Deep);
  CHECK(std::ranges::count(job.plans, Keep::AfterSlow, &Plan::keep) <= 3);

  Job chain;
  chain.steps(30);
  chain.step([&] { chain.spend(300_ms); });
  chain.steps(10, [&] { chain.spend(chain.plans.back().keep == Keep::AfterSlow ? 900_ms : 0); });
  CHECK_EQ(std::ranges::count(chain.plans, Keep::AfterSlow, &Plan::keep), 1);
}

TEST_CASE("evaluation and checkpoints are neither slow nor stalled") {
  Job job;
  job.steps(30);
  job.step([&] {
    job.emit(ModeSwitch{1, false});
    job.emit(ModelCall{1, false, false});
    job.spend(100 * kSecond);
    job.emit(ModelReturn{});
    job.emit(ModeSwitch{1, true});
    job.spend(5_ms);
  });
  job.step([&] { job.range(Kind::Phase, "checkpoint", 200 * kSecond); });
  const StepTotals& totals = job.finish();
  CHECK(job.incidents.empty());
  CHECK_EQ(totals.phases[index(Phase::Eval)], 100 * kSecond);
  CHECK_EQ(totals.phases[index(Phase::Checkpoint)], 200 * kSecond);
  CHECK_EQ(totals.histogram.sum, (31 * 70_ms) + 5_ms);
}

TEST_CASE("a checkpoint does not make its step overdue") {
  Job job({.budget = 1e-9});
  job.steps(30);
  job.step([&] {
    job.range(Kind::Phase, "checkpoint", kSecond);
    job.spend(20_ms);
    CHECK_EQ(job.level, Level::Steps);
  });
}

TEST_CASE("a stall is reported once while it lasts") {
  Job job;
  job.steps(3);
  job.range(Kind::Annotation, "load", [&] {
    job.spend(59 * kSecond);
    CHECK(job.incidents.empty());
    job.spend(600 * kSecond, "io.py:3");
    CHECK_EQ(job.incidents.size(), 1U);
  });
  CHECK_EQ(job.incidents[0].explanation, "no activity for 60 s in load at io.py:3 in main");
  CHECK_EQ(job.converter.totals().stalls, 1U);
}

TEST_CASE("ops without ranges are a heartbeat") {
  Job job({.level = Level::Steps});
  job.steps(3);
  int observed = 0;
  for (int second = 0; second < 300; ++second) {
    observed += job.level == Level::Ops ? 1 : 0;
    job.op("aten::mm", kSecond);
  }
  CHECK(job.incidents.empty());
  CHECK(observed < 100);
}

}  // namespace
}  // namespace otelprof::testing
