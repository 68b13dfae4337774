#include <doctest/doctest.h>

#include <numeric>
#include <random>
#include <set>

#include "assemble/assembler.h"
#include "tests/job.h"
#include "trace/shape.h"

namespace otelprof::testing {
namespace {

// Any events in any order: ranges that overlap, move between threads, cross steps or never end.
void feed_at_random(Assembler& assembler, unsigned seed) {
  const std::vector<std::pair<Kind, const char*>> ranges{
      {Kind::Op, "aten::mm"},      {Kind::Op, "aten::add"},
      {Kind::Annotation, "user"},  {Kind::Annotation, Job::kLoader},
      {Kind::Phase, "backward"},   {Kind::Phase, "gc"},
      {Kind::Phase, "compile"},    {Kind::Annotation, "Optimizer.step#SGD.step"},
      {Kind::Phase, "checkpoint"}, {Kind::Annotation, "gloo:all_reduce"}};
  std::mt19937 random(seed);
  std::vector<uint64_t> open;
  Stamp stamp{.time = kSecond, .thread = 1, .text = "train"};
  assembler.on(stamp, OptimizerBuilt{});
  for (uint64_t event = 1; event < 3000; ++event) {
    stamp.time += static_cast<Nanos>(random() % 3 * 1000);
    stamp.thread = random() % 8 == 0 ? 2 : 1;
    const auto choice = event == 1 ? 0 : random() % 200;
    if (choice == 0) {
      assembler.on(stamp,
                   StepBegin{.id = event, .plan = {Level::Ops}, .extends_previous = random() % 4 == 0});
    } else if (choice == 1) {
      assembler.on(stamp, ModeSwitch{random() % 2, random() % 2 == 0});
    } else if (choice == 2) {
      assembler.on(stamp, WentIdle{});
    } else if (choice == 3) {
      assembler.on(stamp, CollectiveCall{random() % 2 == 0});
    } else if (choice > 5 && choice < 12) {
      assembler.on(stamp, ModelCall{random() % 2, random() % 2 == 0, random() % 2 == 0});
    } else if (choice > 5 && choice < 18) {
      assembler.on(stamp, ModelReturn{});
    } else if (choice == 4) {
      assembler.on(stamp, Gap{1});
    } else if (choice == 5) {
      assembler.on(stamp, ThreadExit{});
    } else if (choice < 100 || open.empty()) {
      const auto [kind, name] = ranges[random() % ranges.size()];
      assembler.on({stamp.time, stamp.thread, name}, RangeBegin{event, kind, random() % 20 == 0});
      open.push_back(event);
    } else {
      std::swap(open.back(), open[random() % 10 == 0 ? random() % open.size() : open.size() - 1]);
      assembler.on(stamp, RangeEnd{open.back(), false});
      open.pop_back();
    }
  }
  assembler.finish(stamp.time);
}

size_t spans_in(const Step& step, const std::vector<NodeIndex>& nodes) {
  return std::accumulate(nodes.begin(), nodes.end(), size_t{0},
                         [&](size_t sum, NodeIndex node) { return sum + 1 + step.tree.nodes[node].folded; });
}

void check_step(Step& step) {
  const PhaseTimes& times = step.phases.times();
  CHECK_EQ(std::reduce(times.begin(), times.end()), step.root().duration());
  CHECK(std::ranges::min(times) >= 0);
  add_phase_spans(step);
  for (const Node& node : step.tree.nodes) {
    CHECK((step.root().start <= node.start && node.start <= node.end && node.end <= step.root().end));
    CHECK(node.self >= 0);
  }
  const size_t recorded = spans_in(step, fold(step, 0));
  for (const size_t max_spans : {1, 2, 7, 50}) {
    Step copy = step;
    const std::vector<NodeIndex> kept = fold(copy, max_spans);
    CHECK_EQ(kept.size(), std::min(max_spans, step.tree.nodes.size()));
    CHECK_EQ(spans_in(copy, kept), recorded);
    std::set<NodeIndex> seen{kRoot};
    for (const NodeIndex node : kept) {
      CHECK(seen.contains(copy.tree.nodes[node].parent));
      seen.insert(node);
    }
  }
}

TEST_CASE("any events give whole trees that fold without loss") {
  size_t steps = 0;
  for (unsigned seed = 0; seed < 200; ++seed) {
    Losses losses;
    Assembler assembler({.nodes = seed % 2 == 0 ? 60U : 100'000U}, losses, [&](Step& step) {
      check_step(step);
      ++steps;
    });
    feed_at_random(assembler, seed);
  }
  CHECK(steps > 1000);
}

TEST_CASE("folding keeps the costliest") {
  Step step(Stamp{}, StepBegin{});
  step.root().end = 100;
  step.tree.nodes.push_back({.end = 10, .kind = Kind::Op});
  step.tree.nodes.push_back({.end = 1, .kind = Kind::Op});
  // Work on a device can outlast the op that launched it.
  step.tree.nodes.push_back({.end = 50, .parent = 2, .kind = Kind::Kernel});
  CHECK((fold(step, 3) == std::vector<NodeIndex>{0, 2, 3}));
}

TEST_CASE("ops past the node limit are still counted") {
  Job job({.level = Level::Ops}, {.max_spans = 0, .capacity = {.nodes = 100}});
  for (int op = 0; op < 5000; ++op) {
    job.op("aten::add", kMicrosecond);
  }
  job.end_step();
  CHECK_EQ(job.finish().ops.series.at("aten::add").calls, 5000U);
  CHECK_EQ(job.finish().ops.series.at("aten::add").self, 5_ms);
  CHECK_EQ(job.converter.traces().pop()->chunks.at(0).count, 101U);
}

TEST_CASE("a lost end does not spoil later steps") {
  Job job;
  job.open(Kind::Phase, "backward");
  job.emit(Gap{1});
  job.end_step();
  job.steps(10);
  CHECK_EQ(job.finish().phases[index(Phase::Forward)], 200_ms);
}

TEST_CASE("a window begins with its work whatever was collected before") {
  Losses losses;
  Nanos duration = 0;
  Assembler assembler({}, losses, [&](Step& step) { duration = step.root().duration(); });
  assembler.on({1_ms, 1, "window"}, StepBegin{.id = 1, .plan = {Level::Ops}, .origin = Origin::Window});
  assembler.on({2_ms, 1, "gc"}, RangeBegin{1, Kind::Phase});
  assembler.on({3_ms, 1}, RangeEnd{1});
  assembler.on({900_ms, 1, "aten::mm"}, RangeBegin{2, Kind::Op});
  assembler.on({905_ms, 1}, RangeEnd{2});
  assembler.finish(999_ms);
  CHECK_EQ(duration, 5_ms);
}

TEST_CASE("names that fall out of use make room") {
  Job job({}, {.capacity = {.names = 64}});
  job.range(Kind::Annotation, "epoch", [&] {
    job.steps(2000, [&] { job.range(Kind::Annotation, "batch " + std::to_string(job.number), 0); });
  });
  job.finish();
  CHECK(job.converter.losses().counts().empty());
}

TEST_CASE("a full queue drops its oldest traces and counts them") {
  Job job({.keep_all = true}, {.max_spans = 3, .queue_bytes = 10'000});
  job.steps(100);
  job.finish();
  uint64_t spans = job.converter.losses().counts().at({"spans", "queue_full"});
  while (const std::optional<Trace> trace = job.converter.traces().pop()) {
    spans += trace->chunks.at(0).count;
  }
  CHECK_EQ(spans, 300U);
}

}  // namespace
}  // namespace otelprof::testing
