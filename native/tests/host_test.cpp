#include <doctest/doctest.h>

#include "sources/host/thread_history.h"
#include "tests/job.h"

namespace otelprof::testing {
namespace {

// What one interval of 100 ms comes to.
HostUse use_until(ThreadReading reading, bool was_runnable = false) {
  ThreadHistory history;
  history.add({.is_runnable = was_runnable});
  reading.time = 100_ms;
  history.add(reading);
  return history.between(0, 100_ms);
}

TEST_CASE("each kind of wait is told from the others, and sleep is none of them") {
  CHECK_EQ(use_until({.cpu = 10_ms, .slices = 3}).waited(), 0);
  CHECK_EQ(use_until({.cpu = 40_ms, .run_queue = 60_ms, .slices = 3})[HostWait::Core], 60_ms);
  CHECK_EQ(use_until({.cpu = 30_ms, .is_runnable = true}, true)[HostWait::Core], 70_ms);
  CHECK_EQ(use_until({.cpu = 20_ms, .slices = 90, .major_faults = 90})[HostWait::Paging], 80_ms);
  CHECK_EQ(use_until({.cpu = 5_ms, .slices = 9, .waits_for_gil = true})[HostWait::Gil], 95_ms);
  CHECK_EQ(use_until({.cpu = 25_ms, .slices = 1, .paused = 80_ms})[HostWait::Paused], 75_ms);
  CHECK_EQ(use_until({.cpu = 90_ms, .slices = 3, .helper_queued = 60_ms})[HostWait::Core], 60_ms);
  const HostUse throttled = use_until({.cpu = 20_ms, .run_queue = 80_ms, .slices = 1, .throttled = 70_ms});
  CHECK_EQ(throttled[HostWait::Quota], 70_ms);
  CHECK_EQ(throttled.waited(), 80_ms);
}

TEST_CASE("a wait that spans readings counts once, and old stretches can still be asked for") {
  ThreadHistory history;
  history.add({.is_runnable = true});
  history.add({.time = 50_ms, .is_runnable = true});
  for (Nanos time = 100_ms; time < 1000 * kSecond; time += 25_ms) {
    history.add({.time = time, .cpu = time - 70_ms, .run_queue = 70_ms, .slices = 1, .is_runnable = true});
  }
  CHECK_EQ(history.between(0, 1000 * kSecond).waited(), 70_ms);
  CHECK_EQ(history.between(500 * kSecond, 600 * kSecond).cpu, doctest::Approx(100e9).epsilon(0.01));
}

std::string_view cause_with(Nanos extra, HostWait reason, Nanos waited) {
  Job job;
  job.converter.add_host_evidence = [&](Step& step) {
    step.evidence.host[reason] = step.begin.number == 30 ? waited : 0;
  };
  job.steps(30);
  job.step([&] { job.range(Kind::Annotation, Job::kLoader, extra); });
  job.finish();
  return job.incidents.at(0).cause;
}

TEST_CASE("the host is blamed only if the step would not have been slow without it") {
  CHECK_EQ(cause_with(100_ms, HostWait::Core, 45_ms), "cpu");
  CHECK_EQ(cause_with(900_ms, HostWait::Paused, 880_ms), "paused");
  CHECK_EQ(cause_with(900_ms, HostWait::Paging, 880_ms), "memory");
  CHECK_EQ(cause_with(900_ms, HostWait::Core, 500_ms), "data");
}

TEST_CASE("a large input is an incident only where sizes do not vary by nature") {
  for (const int spread : {1, 4}) {
    Job job;
    const auto step_of = [&](int64_t rows) {
      job.step([&] {
        job.emit(ModelCall{.module = 1, .dimensions = 2, .sizes = {rows, 8}});
        job.spend(rows * 100_ms);
        job.emit(ModelReturn{});
      });
    };
    for (int number = 0; number < 40; ++number) {
      step_of(1 + (number % spread));
    }
    step_of(12);
    job.finish();
    REQUIRE_EQ(job.incidents.size(), spread == 1 ? 1 : 0);
    CHECK((spread != 1 ||
           job.incidents[0].explanation.ends_with("its input was [12, 8], against a usual [1, 8]")));
  }
}

}  // namespace
}  // namespace otelprof::testing
