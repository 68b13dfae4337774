// Steps that do more work by design, rollouts, and the samples and tokens that are counted.
#include <doctest/doctest.h>

#include "tests/job.h"

namespace otelprof::testing {
namespace {

class Trainer : public Job {
 public:
  Trainer() : Job({.level = Level::Steps}) {}

  void call(const ModelCall& model, Nanos time = 1_ms) {
    emit(model);
    op("aten::mm", time);
    emit(ModelReturn{});
  }

  static ModelCall with_grad(int64_t rows, int64_t columns = 4) {
    return {.module = 1, .dimensions = 2, .sizes = {rows, columns}};
  }
  static ModelCall in_eval_mode(int64_t rows, int64_t columns = 4) {
    return {.module = 1, .with_grad = false, .training = false, .dimensions = 2, .sizes = {rows, columns}};
  }
  static ModelCall on_ids(int64_t sequences, int64_t length) {
    return {.module = 1,
            .with_grad = false,
            .takes_token_ids = true,
            .dimensions = 2,
            .sizes = {sequences, length}};
  }

  void update(Nanos backward = 4_ms) {
    range(Kind::Phase, "backward", backward);
    range(Kind::Annotation, "Optimizer.step#SGD.step", 1_ms);
    end_step();
  }

  void updates(int count, int64_t rows = 64) {
    while (count-- > 0) {
      call(with_grad(rows));
      update();
    }
  }

  void episode(int actions, const Body& extra = [] {}) {
    for (int action = 0; action < actions; ++action) {
      call(with_grad(1));
    }
    extra();
    update(actions * 1_ms);
  }

  // Each call is followed by 2 ms at line 5.
  void run_in_eval_mode(int calls, int64_t rows) {
    emit(ModeSwitch{1, false});
    for (int turn = 0; turn < calls; ++turn) {
      call(in_eval_mode(rows));
      spend(2_ms, "env.py:5");
    }
    emit(ModeSwitch{1, true});
  }

  void fetch(int64_t samples) {
    range(Kind::Annotation, kLoader, 1_ms);
    emit(Fetched{samples});
  }

  double work(const std::string& unit) {
    const SortedMap<double>& all = converter.assembler().work().all();
    return all.contains(unit) ? all.at(unit) : 0;
  }
};

TEST_CASE("a longer episode is not slow, and a delay within one is") {
  Trainer job;
  for (int episode = 0; episode < 40; ++episode) {
    job.episode(episode == 3 || episode >= 30 ? 200 : 15);
  }
  CHECK(job.incidents.empty());
  job.episode(400, [&] { job.spend(3000_ms, "train.py:9"); });
  job.episode(15);
  job.finish();
  REQUIRE_EQ(job.incidents.size(), 1U);
  CHECK_EQ(job.incidents[0].cause, "code");
}

TEST_CASE("only the first step of a curriculum's stage is taken for an oversized batch") {
  Trainer job;
  for (int step = 0; step < 60; ++step) {
    const int64_t length = step < 30 ? 10 : 100;
    job.call(Trainer::with_grad(8, length), length * 1_ms);
    job.update(length * 1_ms);
  }
  job.finish();
  REQUIRE_EQ(job.incidents.size(), 1U);
  CHECK_EQ(job.incidents[0].number, 30);
}

TEST_CASE("calls in eval mode are a rollout only if the updates can live on them") {
  struct Case {
    int calls;
    int64_t rows;
    bool comes_first;
    bool has_loader;
    bool is_rollout;
  };
  for (const Case& given :
       {Case{64, 2, true, false, true}, Case{64, 64, true, false, false}, Case{64, 2, false, false, false},
        Case{64, 2, true, true, false}, Case{5, 1, true, false, false}}) {
    Trainer job;
    for (int cycle = 0; cycle < 12; ++cycle) {
      if (cycle > 0 || given.comes_first) {
        job.run_in_eval_mode(given.calls, given.rows);
      }
      for (int update = 0; update < 16; ++update) {
        if (given.has_loader) {
          job.fetch(64);
        }
        job.updates(1);
      }
    }
    const PhaseTimes phases = job.finish().phases;
    CHECK_EQ(phases[index(Phase::Eval)] == 0, given.is_rollout);
    CHECK(job.incidents.empty());
  }
}

TEST_CASE("samples between a rollout's calls have its phase, and those after its last call do not") {
  Trainer job;
  job.updates(2);
  for (int turn = 0; turn < 5; ++turn) {
    job.call(Trainer::on_ids(1, 4));
    job.spend(100_ms, turn < 4 ? "env.py:5" : "reward.py:8");
  }
  job.call(Trainer::with_grad(64));
  std::map<int, Phase> phases;
  for (const StackSample& sample : job.converter.assembler().open_steps().begin()->second->evidence.samples) {
    phases[sample.site.line] = sample.phase;
  }
  CHECK_EQ(phases.at(5), Phase::NoGrad);
  CHECK_EQ(phases.at(8), Phase::Other);
}

TEST_CASE("a hand-written loop's tokens are counted from the lengths of its inputs") {
  struct Case {
    std::vector<int64_t> lengths;
    double input;
    double output;
  };
  for (const Case& given : {
           Case{{7, 1, 1, 1, 3, 1}, 10, 6},
           // Without a cache, and with a window of 8.
           Case{{4, 5, 6, 7, 8, 8, 8}, 4, 7},
           // The whole text is scored at the end.
           Case{{7, 1, 1, 10}, 7, 3},
           // Encoders, and a recommender.
           Case{{8, 8, 8, 8, 8, 8}, 0, 0},
           Case{{9, 4, 5, 6, 12, 1, 3}, 0, 0},
           Case{{1, 1, 1, 1, 1, 1}, 0, 0},
       }) {
    Trainer job;
    job.updates(2);
    for (const int64_t length : given.lengths) {
      job.call(Trainer::on_ids(2, length));
    }
    CHECK_EQ(job.work("input_tokens"), 2 * given.input);
    CHECK_EQ(job.work("output_tokens"), 2 * given.output);
  }
}

TEST_CASE("calls that a lean step only counts are tokens too") {
  Trainer job;
  job.updates(2);
  for (const int64_t length : {6, 1, 1}) {
    job.call(Trainer::on_ids(3, length));
  }
  job.emit(RepeatedCalls{.count = 40});
  CHECK_EQ(job.work("output_tokens"), 3 * 43);
}

TEST_CASE("a prompt's pass is no slow step") {
  Trainer job;
  job.emit(StepEnd{job.step_id});
  for (StepId id = 1000; id < 1200; ++id) {
    const int64_t length = id % 40 != 0 ? 1 : (id == 1160 ? 900 : 100);
    job.emit(StepBegin{.id = id, .number = job.number++, .origin = Origin::Marked, .found = true}, "infer");
    job.emit(StepModel{id, 1}, "decoder");
    job.call(Trainer::on_ids(1, length), 5_ms + (length * 1_ms));
    job.emit(StepEnd{id});
    job.spend(1_ms);
  }
  job.spend(100_ms);
  CHECK(job.incidents.empty());
  CHECK_EQ(job.work("output_tokens"), 200);
}

TEST_CASE("a loader's samples count once they are trained on, and give way to a better count") {
  Trainer job;
  for (int skipped = 0; skipped < 5; ++skipped) {
    job.fetch(8);
  }
  job.updates(1, 8);
  job.fetch(8);
  job.fetch(3);
  job.updates(1, 8);
  for (int validated = 0; validated < 4; ++validated) {
    job.fetch(100);
    job.call(Trainer::in_eval_mode(100));
  }
  job.fetch(8);
  job.updates(1, 8);
  CHECK_EQ(job.work("samples"), 27);
  job.emit(Work{5}, "samples");
  job.fetch(8);
  job.updates(1, 8);
  CHECK_EQ(job.work("samples"), 5);
}

}  // namespace
}  // namespace otelprof::testing
