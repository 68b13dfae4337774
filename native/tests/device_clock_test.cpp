#include <doctest/doctest.h>

#include "tests/job.h"
#include "tests/rows.h"

namespace otelprof::testing {
namespace {

// A made-up job with one stream. Each step fetches, launches its work in 3 ms, and may then wait for it.
class DeviceJob : public Job {
 public:
  struct Times {
    Nanos fetch = 2_ms;
    Nanos work = 100_ms;
    bool waits = false;
  };

  DeviceJob() { record({.begins = step_id}); }

  void run(int count, const Times& times) {
    while (count-- > 0) {
      range(Kind::Annotation, kLoader, times.fetch);
      record({});
      range(Kind::Phase, "backward", [&] {
        tail_ = std::max(tail_, now) + times.work;
        spend(3_ms);
      });
      record({.follows_model = true});
      if (const Nanos wait = tail_ - now; times.waits && wait > 0) {
        spend(wait, "train.py:9");
        emit(DeviceWait{wait, false});
      }
      emit(DeviceEvent{.ends = step_id});
      const StepId ended = step_id;
      end_step();
      record({.ends = ended, .begins = step_id});
    }
  }

  const StepTotals& drain() {
    spend(std::max<Nanos>(tail_ - now, 0));
    deliver();
    return finish();
  }

 private:
  void record(DeviceEvent event) {
    event.recorded = now;
    event.since = passed_;
    event.passed = passed_ = tail_ = std::max(tail_, now);
    event.follows_last = true;
    queued_.push_back(event);
    deliver();
  }

  void deliver() {
    for (; !queued_.empty() && queued_.front().passed <= now; queued_.pop_front()) {
      emit(queued_.front());
    }
  }

  Nanos tail_ = 0;
  Nanos passed_ = 0;
  std::deque<DeviceEvent> queued_;
};

double per_step(const std::vector<std::string>& rows, const std::string& table, const std::string& phase) {
  Nanos sum = 0;
  for (const std::string& row : rows) {
    sum += number_in(row, table, phase);
  }
  return static_cast<double>(sum) / static_cast<double>(rows.size()) / kMillisecond;
}

TEST_CASE("a step is as long as on its device, and only idle time is charged to the host") {
  struct Case {
    DeviceJob::Times times;
    double idle_in_data;
  };
  for (const auto& [times, idle] : {Case{{}, 0}, Case{{.fetch = 60_ms}, 0}, Case{{.fetch = 147_ms}, 50},
                                    Case{{.fetch = 60_ms, .waits = true}, 60}}) {
    DeviceJob job;
    job.run(30, times);
    job.drain();
    std::vector<std::string> rows = lines_in(job.converter.take_rows().text);
    std::erase_if(rows, [](const std::string& row) { return has_text(row, "outcome"); });
    CHECK(std::ranges::count(rows, 1, [](const std::string& row) { return number_in(row, "paced_steps"); }) ==
          29);
    CHECK(per_step(rows, "phases_ns", "backward") == doctest::Approx(100));
    CHECK(per_step(rows, "phases_ns", "data") == doctest::Approx(idle));
    CHECK(per_step(rows, "device_idle_ns", "data") == doctest::Approx(idle));
    CHECK(job.incidents.empty());
  }
}

TEST_CASE("a slow step of the device is not blamed on the line that waits, or on a later step") {
  for (const bool waits : {false, true}) {
    DeviceJob job;
    job.run(20, {.waits = waits});
    job.run(1, {.work = 900_ms, .waits = waits});
    job.run(5, {.waits = waits});
    job.drain();
    REQUIRE(job.incidents.size() == 1);
    CHECK(job.incidents[0].number == 20);
    CHECK(job.incidents[0].cause == "gpu");
  }
}

TEST_CASE("a slow fetch that the device's queue hides is no slow step") {
  DeviceJob job;
  job.run(20, {});
  job.run(1, {.fetch = 900_ms});
  job.run(5, {});
  job.drain();
  CHECK(job.incidents.empty());
}

}  // namespace
}  // namespace otelprof::testing
