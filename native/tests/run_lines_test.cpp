// The lines and the parts of the time outside steps, on a made-up clock.
#include "totals/run_lines.h"

#include <doctest/doctest.h>

#include "session/run_sampler.h"
#include "tests/job.h"

namespace otelprof::testing {
namespace {

// A process with one thread, which is sampled every 10 ms outside its steps.
struct SampledServer {
  void spend(Nanos time, int line, Activity activity = Activity::Run) {
    for (const Nanos end = now + time; now < end; now += 10_ms) {
      lines.add(0, now + 5_ms, {.site = {"serve.py", line, "handle"}, .activity = activity, .time = 10_ms});
    }
  }

  void step(Nanos time, const SpanContext& parent = {}, Origin origin = Origin::Marked) {
    Step step({now, 1, "infer"}, {.origin = origin, .parent = parent});
    step.root().end = now += time;
    lines.add(step, 0);
    clock.add(step);
  }

  [[nodiscard]] Nanos time_at(std::string_view part, int line, Activity activity = Activity::Run) const {
    RunLines::ByPart parts = lines.by_part();
    Nanos time = 0;
    for (const RunLine& found : parts[part]) {
      time += found.site.line == line && found.activity == activity ? found.time : 0;
    }
    return time;
  }

  RunLines lines;
  RunTime clock;
  Nanos now = kSecond;
};

PythonFrame frame_in(const std::string& file, const std::string& function, bool is_users = false) {
  return {std::make_shared<PythonFunction>(PythonFunction{file, function, is_users}), 1};
}

}  // namespace

TEST_CASE("a sample goes to the part of the run that it lies in, however long that is") {
  SampledServer server;
  server.spend(100 * kSecond, 1);
  for (int request = 0; request < 20; ++request) {
    server.step(10_ms);
    server.spend(50_ms, 2);
  }
  server.step(10_ms);
  server.spend(30 * kSecond, 3);
  CHECK(server.time_at("start_up", 1) == 100 * kSecond);
  CHECK(server.time_at("between_steps", 2) == kSecond);
  CHECK(server.lines.by_part().at("between_steps").at(0).gaps == 20);
  CHECK(server.time_at("after_last_step", 3) == 30 * kSecond);
}

TEST_CASE("a wait is work only inside a request's span") {
  SampledServer server;
  SpanContext span;
  for (uint64_t request = 1; request <= 11; ++request) {
    server.spend(100_ms, 1, Activity::Wait);
    span.span = request;
    span.unix_start = server.now;
    server.spend(30_ms, 2, Activity::Wait);
    server.step(10_ms, span);
    server.spend(20_ms, 3, Activity::Wait);
    span.ended_unix_start = span.unix_start;
    span.ended_unix_end = server.now;
  }
  CHECK(server.time_at("between_steps", 1, Activity::Wait) == kSecond);
  CHECK(server.time_at("between_steps", 2, Activity::Blocked) == 300_ms);
  CHECK(server.time_at("between_steps", 3, Activity::Blocked) == 200_ms);
}

TEST_CASE("a wait for the device to finish a step is not between steps") {
  SampledServer server;
  for (int request = 0; request < 11; ++request) {
    Step step({server.now, 1, "infer"}, {.origin = Origin::Marked});
    step.root().end = server.now;
    server.spend(50_ms, 1);
    step.gpu.timing.end = server.now;
    server.spend(20_ms, 2);
    server.lines.add(step, 0);
  }
  CHECK(server.time_at("between_steps", 1) == 0);
  CHECK(server.time_at("between_steps", 2) == 200_ms);
}

TEST_CASE("a span that holds many steps waits for its client between them") {
  SampledServer server;
  const SpanContext session{.span = 1, .unix_start = server.now};
  for (int message = 0; message < 11; ++message) {
    server.spend(100_ms, 1, Activity::Wait);
    server.step(10_ms, session);
  }
  CHECK(server.time_at("between_steps", 1, Activity::Wait) == kSecond);
}

TEST_CASE("windows are the time before, between and after the other steps") {
  SampledServer server;
  server.clock.begin_at(0);
  for (const Origin origin :
       {Origin::Window, Origin::Marked, Origin::Window, Origin::Marked, Origin::Window}) {
    server.step(100_ms, {}, origin);
    server.now += 10_ms;
  }
  server.clock.extend_to(server.now);
  const auto parts = server.clock.parts({});
  CHECK(parts.at("start_up") == 1110_ms);
  CHECK(parts.at("steps") == 200_ms);
  CHECK(parts.at("between_steps") == 120_ms);
  CHECK(parts.at("after_last_step") == 120_ms);
}

TEST_CASE("the frames under the user's line say what it is doing") {
  const PythonFrame own = frame_in("serve.py", "main", true);
  const PythonFrame library = frame_in("/site-packages/torch/nn/init.py", "normal_");
  const auto line_of = [&](const PythonFrame& between) {
    return run_line_of({.frames = {library, between, own}}, true, 1);
  };
  CHECK(line_of(library).activity == Activity::Load);
  CHECK(line_of(frame_in("<frozen importlib._bootstrap>", "_find_and_load")).activity == Activity::Import);
  CHECK(line_of(library).site.file == "serve.py");
  CHECK(line_of(frame_in("/lib/python3.11/asyncio/runners.py", "run")).site.empty());
}

TEST_CASE("a long first step starts the exporter, and its lines are known before it ends") {
  Job job;
  job.spend(500_ms, "train.py:4");
  CHECK_FALSE(job.converter.has_results());
  job.spend(kSecond, "train.py:4");
  CHECK(job.converter.has_results());
  CHECK(job.converter.run_lines().by_part().at("start_up").at(0).site.line == 4);
}

TEST_CASE("only silence after the loop that trains is a stall") {
  Job job;
  job.steps(10);
  job.is_past_loop = true;
  for (int second = 0; second < 100; ++second) {
    job.spend(kSecond, "train.py:" + std::to_string(20 + (second % 2)));
  }
  CHECK(job.incidents.empty());
  job.spend(61 * kSecond, "train.py:30");
  REQUIRE(job.incidents.size() == 1);
  CHECK(job.incidents[0].after_loop);
}

}  // namespace otelprof::testing
