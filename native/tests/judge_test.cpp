#include <random>
#include <tuple>

#include "tests/check.h"
#include "tests/job.h"

namespace otelprof::testing {
namespace {

// The one slow step among usual ones.
Incident slow_step(Job& job, const Job::Body& extra) {
  job.steps(30);
  job.step(extra);
  job.steps(5);
  job.finish();
  CHECK_EQ(job.incidents.size(), 1U);
  CHECK_EQ(job.incidents[0].number, 30);
  CHECK(job.incidents[0].trace);
  return job.incidents[0];
}

TEST(each_fault_in_400_steps_gets_its_cause_at_every_level) {
  for (const PaceOptions pace : {PaceOptions{}, PaceOptions{.budget = 1e-9},
                                 PaceOptions{.level = Level::Steps}, PaceOptions{.level = Level::Ops}}) {
    Job job(pace);
    const std::vector<std::pair<Cause, Job::Body>> faults{
        {Cause::Data, [&] { job.range(Kind::Annotation, Job::kLoader, 300_ms); }},
        {Cause::Gc, [&] { job.range(Kind::Phase, "gc", 300_ms); }},
        {Cause::Op, [&] { job.op("aten::mm", 300_ms); }},
        {Cause::Compile, [&] { job.range(Kind::Phase, "compile", 300_ms); }},
        {Cause::Code, [&] { job.spend(300_ms, "train.py:42"); }}};
    for (const auto& [cause, fault] : faults) {
      job.steps(70);
      job.step(fault);
    }
    job.steps(45);
    CHECK_EQ(job.finish().steps, 400U);
    CHECK_EQ(job.incidents.size(), faults.size());
    for (size_t at = 0; at < faults.size(); ++at) {
      CHECK_EQ(job.incidents[at].cause, faults[at].first);
    }
    CHECK(job.incidents.back().explanation.ends_with("at train.py:42 in main"));
  }
}

TEST(the_explanation_has_the_figures) {
  Job job;
  CHECK_EQ(slow_step(job, [&] { job.range(Kind::Annotation, Job::kLoader, 342_ms); }).explanation,
           "412 ms against a usual 70 ms; waited 344 ms for the DataLoader");
}

TEST(a_recorded_op_is_named) {
  Job job({.level = Level::Ops});
  CHECK_EQ(slow_step(job, [&] { job.op("aten::mm", 2000_ms); }).explanation,
           "2.1 s against a usual 70 ms; aten::mm took 2.0 s, against a usual 20 ms");
}

TEST(unrecorded_time_is_not_blamed_on_the_ops_that_follow) {
  Job job({.budget = 1e-9});
  const Incident incident = slow_step(job, [&] { job.op("aten::sort", 500_ms); });
  CHECK(incident.explanation.ends_with("in an op called at model.py:7 in main"));
}

TEST(an_overdue_step_records_its_remaining_ops) {
  Job job({.budget = 1e-9});
  const Incident incident = slow_step(job, [&] {
    CHECK_EQ(job.level, Level::Steps);
    for (int call = 0; call < 100; ++call) {
      job.op("aten::sort", 10_ms);
    }
  });
  CHECK(incident.explanation.find("aten::sort took 8") != std::string::npos);
}

TEST(time_that_nothing_accounts_for_is_unknown) {
  Job job({.level = Level::Ops});
  const Incident incident = slow_step(job, [&] {
    job.range(Kind::Phase, "gc", 100_ms);
    job.op("aten::mm", 100_ms);
    job.spend(100_ms, "train.py:2");
  });
  CHECK_EQ(incident.cause, Cause::Unknown);
}

TEST(usual_work_sampled_after_the_delay_is_not_blamed) {
  Job job({.level = Level::Steps}, {.slow_factor = 1.2});
  CHECK_EQ(slow_step(job, [&] { job.spend(50_ms, "train.py:2"); }).cause, Cause::Unknown);
}

TEST(only_torchs_own_synchronize_is_a_wait_for_the_gpu) {
  for (const auto& [file, cause] :
       {std::pair{"/lib/torch/cuda/__init__.py", Cause::Gpu}, std::pair{"/job/locks.py", Cause::Code}}) {
    Job job;
    job.library_frames = {{std::make_shared<PythonFunction>(PythonFunction{file, "synchronize"}), 9}};
    CHECK_EQ(slow_step(job, [&] { job.spend(300_ms, "train.py:2"); }).cause, cause);
  }
}

TEST(waiting_for_the_last_reduction_is_collective) {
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

TEST(a_step_must_be_20_ms_over) {
  Job job;
  for (const Nanos time : {1_ms, 1_ms, 1_ms, 1_ms, 1_ms, 1_ms, 1_ms, 1_ms, 1_ms, 1_ms, 1_ms, 20_ms, 23_ms}) {
    job.spend(time);
    job.end_step();
  }
  job.finish();
  CHECK_EQ(job.incidents.size(), 1U);
  CHECK_EQ(job.incidents[0].duration, 23_ms);
}

TEST(a_lasting_change_becomes_the_baseline) {
  Job job;
  job.steps(200);
  job.steps(200, [&] { job.spend(200_ms); });
  job.step([&] { job.spend(900_ms); });
  job.finish();
  CHECK_EQ(job.incidents.size(), 9U);
  CHECK(job.incidents.back().explanation.starts_with("970 ms against a usual 270 ms"));
}

TEST(lengths_that_vary_by_nature_are_seldom_slow) {
  Job job;
  std::mt19937 random(0);
  std::lognormal_distribution<double> length(5, 1);
  job.steps(1000, [&] { job.op("aten::mm", static_cast<Nanos>(length(random) * kMillisecond)); });
  job.finish();
  CHECK(job.incidents.size() < 20);
}

TEST(a_few_noisy_steps_do_not_hide_a_wait) {
  for (const auto& [cause, kind, name] :
       {std::tuple{Cause::Data, Kind::Annotation, Job::kLoader}, std::tuple{Cause::Gc, Kind::Phase, "gc"},
        std::tuple{Cause::Compile, Kind::Phase, "compile"},
        std::tuple{Cause::Collective, Kind::Annotation, "gloo:barrier"}}) {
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

TEST(a_wait_that_comes_often_is_usual) {
  Job job;
  for (int round = 0; round < 50; ++round) {
    job.steps(3);
    job.step([&] { job.range(Kind::Annotation, Job::kLoader, 300_ms); });
  }
  job.finish();
  CHECK(job.incidents.size() < 3);
}

TEST(slow_steps_are_all_counted_but_do_not_flood_the_backend) {
  Job job;
  for (int round = 0; round < 100; ++round) {
    job.steps(30);
    job.step([&] { job.range(Kind::Annotation, Job::kLoader, 100_ms); });
  }
  CHECK_EQ(job.finish().slow[index(Cause::Data)], 100U);
  const auto limited = job.converter.losses().counts().at({"traces", "rate_limited"});
  CHECK(limited > 50);
  CHECK_EQ(std::ranges::count_if(job.incidents, [](const Incident& each) { return !each.trace; }),
           static_cast<ptrdiff_t>(limited));
}

TEST(an_after_slow_step_triggers_no_other) {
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

TEST(evaluation_and_checkpoints_are_neither_slow_nor_stalled) {
  Job job;
  job.steps(30);
  job.step([&] {
    job.emit(Evaluation{Evaluation::Edge::Begin});
    job.range(Kind::Annotation, Job::kLoader, 100 * kSecond);
    job.emit(Evaluation{Evaluation::Edge::Continues});
    job.emit(Evaluation{Evaluation::Edge::Ended});
    job.spend(500_ms);
  });
  job.step([&] { job.range(Kind::Phase, "checkpoint", 200 * kSecond); });
  const StepTotals& totals = job.finish();
  CHECK(job.incidents.empty());
  CHECK_EQ(totals.phases[index(Phase::Eval)], 100 * kSecond);
  CHECK_EQ(totals.phases[index(Phase::Checkpoint)], 200 * kSecond);
  CHECK_EQ(totals.histogram_sum, (31 * 70_ms) + 500_ms);
}

TEST(a_checkpoint_does_not_make_its_step_overdue) {
  Job job({.budget = 1e-9});
  job.steps(30);
  job.step([&] {
    job.range(Kind::Phase, "checkpoint", kSecond);
    job.spend(20_ms);
    CHECK_EQ(job.level, Level::Steps);
  });
}

TEST(a_stall_is_reported_once_while_it_lasts) {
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

TEST(ops_without_ranges_are_a_heartbeat) {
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
