#include "tests/rows.h"

#include <doctest/doctest.h>

#include "assemble/device.h"
#include "session/messages.h"
#include "session/rows.h"
#include "tests/job.h"

namespace otelprof::testing {
namespace {

std::vector<std::string> lines_in_pieces(const OpRows& rows) {
  std::string text;
  for (const std::string& piece : rows.pieces) {
    text += piece;
  }
  return lines_in(text);
}

std::vector<OpRows> take_op_rows(Job& job) {
  std::vector<OpRows> steps;
  while (std::optional<OpRows> rows = job.converter.op_rows().pop()) {
    steps.push_back(std::move(*rows));
  }
  return steps;
}

int64_t sum_where(const std::vector<std::string>& rows, const std::string& text, const std::string& key) {
  int64_t sum = 0;
  for (const std::string& row : rows) {
    sum += has_text(row, text) ? number_in(row, key) : 0;
  }
  return sum;
}

TEST_CASE("a long step among the first has its row replaced, and is slow unless it only warms up") {
  for (const int number : {1, 5}) {
    Job job;
    job.steps(number);
    job.step([&] { job.spend(4000_ms, "train.py:2"); });
    job.steps(4);
    job.finish();
    std::vector<std::string> rows = lines_in(job.converter.take_rows().text);
    std::erase_if(rows, [&](const std::string& row) { return number_in(row, "number") != number; });
    REQUIRE(rows.size() == 2);
    CHECK(!has_text(rows[0], "outcome"));
    const Nanos excess = number_in(rows[1], "excess_ns");
    CHECK(excess / 1_ms == 4000);
    CHECK(rows[1] == rows[0].substr(0, rows[0].size() - 1) + R"(,"outcome":")" +
                         (number == 1 ? "warm_up" : "code") + R"(","excess_ns":)" + std::to_string(excess) +
                         R"(,"replaces":true})");
    CHECK(job.incidents.size() == (number == 1 ? 0 : 1));
  }
}

TEST_CASE("a range that a step's end cuts has its call in one step, and its time in both") {
  Job job;
  job.range(Kind::Annotation, "update", [&] {
    job.step();
    job.spend(5_ms);
  });
  job.step();
  job.finish();
  const std::vector<std::string> rows = lines_in(job.converter.take_rows().text);
  REQUIRE(rows.size() == 2);
  CHECK(pair_in(rows[0], "update") == std::pair<int64_t, int64_t>(1, 70_ms));
  CHECK(pair_in(rows[1], "update") == std::pair<int64_t, int64_t>(0, 5_ms));
}

TEST_CASE("a line's samples in and outside ops are summed, and its site is written in parts") {
  Job job;
  job.step([&] {
    job.spend(1000_ms, "/job/train.py:2");
    job.spend(1000_ms, "/job/train.py:2", true);
  });
  job.finish();
  const std::string row = job.converter.take_rows().text;
  const std::string line = R"([["/job/train.py",2,"main"],null,"",)";
  CHECK(has_text(row, line));
  CHECK(row.find(line) == row.rfind(line));
}

TEST_CASE("a full queue drops whole recorded steps, and keeps the newest") {
  constexpr int kOps = 3000;
  constexpr int kSteps = 8;
  Job job({.level = Level::Deep});
  job.steps(kSteps, [&] {
    for (int op = 0; op < kOps; ++op) {
      job.op(std::to_string(op) + std::string(900, 'x'), 1000);
    }
  });
  job.finish();
  const std::vector<OpRows> steps = take_op_rows(job);
  REQUIRE(!steps.empty());
  CHECK(steps.size() < kSteps);
  CHECK(job.converter.losses().counts().at({"recorded_steps", "queue_full"}) == kSteps - steps.size());
  CHECK(number_in(steps.back().step, "number") == kSteps - 1);
  for (const OpRows& rows : steps) {
    CHECK(lines_in_pieces(rows).size() == kOps + 3);
    CHECK(number_in(to_json(rows, 0), "ops") == std::ssize(rows.pieces) - 1);
    CHECK(to_json(rows, rows.pieces.size() - 1) == R"({"ops":0})");
  }
}

TEST_CASE("steps at level ops send their op rows ever more seldom") {
  Job job({.level = Level::Ops});
  job.steps(230);
  job.finish();
  std::vector<int64_t> numbers;
  for (const OpRows& rows : take_op_rows(job)) {
    numbers.push_back(number_in(rows.step, "number"));
    CHECK(has_text(rows.step, R"("is_deep":false)"));
    CHECK(sum_where(lines_in_pieces(rows), R"("phase":"backward")", "host_ns") == 40_ms);
  }
  CHECK(numbers == std::vector<int64_t>{1, 2, 3, 4, 33, 91, 206});
}

TEST_CASE("ops that find no room in the tree keep their phases") {
  Job job({.level = Level::Ops}, {.capacity = {.nodes = 0}});
  job.steps(2);
  job.finish();
  const std::vector<std::string> rows = lines_in_pieces(take_op_rows(job).at(0));
  CHECK(sum_where(rows, R"("phase":"forward")", "host_ns") == 20_ms);
  CHECK(sum_where(rows, R"("phase":"backward")", "host_ns") == 40_ms);
  CHECK(sum_where(rows, R"("phase":"optimizer")", "host_ns") == 8_ms);
}

TEST_CASE("a module's own time leaves out its ops, its submodules and pauses") {
  Job job({.level = Level::Deep});
  job.step([&] {
    job.range(Kind::Module, "outer", [&] {
      job.spend(3_ms);
      job.range(Kind::Annotation, "user", 2_ms);
      job.range(Kind::Phase, "gc", 50_ms);
      job.op("aten::relu", 7_ms);
      job.range(Kind::Module, "inner", 1_ms);
    });
  });
  job.finish();
  std::vector<std::string> rows = lines_in_pieces(take_op_rows(job).at(0));
  std::erase_if(rows, [](const std::string& row) { return has_text(row, R"("op":)"); });
  CHECK(sum_where(rows, R"("module":"outer")", "host_ns") == 5_ms);
  CHECK(sum_where(rows, R"("module":"outer")", "calls") == 1);
  CHECK(sum_where(rows, R"("module":"inner")", "host_ns") == 1_ms);
}

TEST_CASE("the kernels of a step's op rows add up to the step's, with or without an op or a node") {
  const Name op("aten::mm");
  const Name kernel("gemm");
  Step step({}, {});
  step.phases.enter(Phase::Backward, 1, 0);
  step.phases.finish(100, Phase::Other);
  step.tree.nodes.push_back({.end = 10, .name = &op, .kind = Kind::Op});
  step.ops[&op].calls = 1;
  Nanos time = 1;
  for (const bool has_room : {true, false}) {
    for (const NodeIndex launch : {NodeIndex{1}, kRoot}) {
      add_device_work(step, launch, {.end = time *= 2, .launched_at = 5}, kernel, has_room);
    }
  }
  const std::vector<std::string> rows = lines_in_pieces(op_rows_of(step, "{}", phase_labels({})));
  OpTotal sum;
  for (const std::string& row : rows) {
    const auto [calls, each] = pair_in(row, "gemm");
    sum += {.calls = static_cast<uint64_t>(calls), .device = each};
  }
  CHECK(sum.calls == step.gpu.kernels.at(&kernel).calls);
  CHECK(sum.device == step.gpu.kernels.at(&kernel).device);
  CHECK(sum_where(rows, "", "device_ns") == sum.device);
  CHECK(sum_where(rows, R"("number":0,"phase":"backward")", "device_ns") == 4);
}

}  // namespace
}  // namespace otelprof::testing
