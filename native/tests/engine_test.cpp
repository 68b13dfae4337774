// All of a session's threads at once, for the sanitizers: the job's, the drain, the GPU's worker and readers.
#include "session/engine.h"

#include <doctest/doctest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <thread>

#include "session/callbacks.h"
#include "session/collectives.h"

extern "C" void double_launch(const char* name, int64_t nanos);

namespace otelprof::testing {
namespace {

constexpr OtelprofProbe kProbe{[] { return true; },
                               [](OtelprofObserve) {},
                               [](int) {},

                               []() -> const void* { return nullptr; },
                               [](const void*) { return false; },
                               [](int, OtelprofDeviceMemory* memory) { return (*memory = {1, 2, 3}, true); },
                               [](int) { return OtelprofStream{}; },
                               [](bool) {}};

void serve(int requests) {
  const OtelprofCore& core = callbacks::core();
  while (requests-- > 0) {
    const StepId step = callbacks::tracker()->begin_marked("request", {});
    for (uint64_t op = 1; op <= 10; ++op) {
      core.begin_op(op, "aten::mm", false);
      double_launch("gemm", 100);
      core.end_op(op);
    }
    callbacks::tracker()->end_marked(step);
    std::this_thread::sleep_for(std::chrono::microseconds(500));
  }
}

class Faulty final : public Pipeline {
 public:
  explicit Faulty(int faults)
      : Pipeline({}, {}, std::make_shared<Planner>(ScheduleOptions{}), {}, Counting::Nothing),
        faults_(faults) {}
  std::atomic<bool> has_worked = false;
  std::atomic<bool> has_given_up = false;

 private:
  void work(bool /*last*/) override {
    if (faults_-- > 0) {
      throw std::runtime_error("odd");
    }
    has_worked = true;
  }
  void give_up() override { has_given_up = true; }

  int faults_;
};

TEST_CASE("a passing fault is counted and a lasting one ends recording") {
  for (const int faults : {3, 1000}) {
    Faulty pipeline(faults);
    pipeline.wake();
    while (!pipeline.has_worked && !pipeline.has_given_up) {
      std::this_thread::sleep_for(std::chrono::milliseconds(10));
    }
    pipeline.stop();
    CHECK_EQ(pipeline.snapshot().fault, faults == 3 ? "" : "odd");
    CHECK_EQ(pipeline.snapshot().losses.counts().at({"events", "internal_error"}), faults == 3 ? 3U : 300U);
  }
}

// NOLINTBEGIN(concurrency-mt-unsafe)
TEST_CASE("the flight recorder is not dumped once a group has settings under which that can crash") {
  const auto may_dump_with = [](const char* variable, const char* value) {
    const pid_t child = fork();
    if (child == 0) {
      const OtelprofGroup group{"0", "default_pg", nullptr, 2, true};
      setenv(variable, value, 1);
      collectives::find_group(&group);
      collectives::add_group(&group);
      unsetenv(variable);
      _exit(collectives::may_dump_flight_recorder() ? 0 : 1);
    }
    int status = 0;
    return waitpid(child, &status, 0) == child && status == 0;
  };
  CHECK(may_dump_with("TORCH_NCCL_BLOCKING_WAIT", "0"));
  CHECK(may_dump_with("TORCH_NCCL_CUDA_EVENT_CACHE", "true"));
  CHECK(!may_dump_with("TORCH_NCCL_BLOCKING_WAIT", "1"));
  CHECK(!may_dump_with("NCCL_BLOCKING_WAIT", "yes"));
  CHECK(!may_dump_with("TORCH_NCCL_CUDA_EVENT_CACHE", "False"));
}
// NOLINTEND(concurrency-mt-unsafe)

TEST_CASE("the thread that dumps the flight recorder is prepared first") {
  static thread_local bool is_prepared = false;
  OtelprofProbe probe = kProbe;
  probe.read_flight_recorder = [](void (*take)(void*, const char*), void* context) {
    take(context, is_prepared ? "prepared" : "not prepared");
  };
  FlightRecorderReader reader(probe);
  reader.ask([] { is_prepared = true; });
  std::string dump;
  while ((dump = reader.take()).empty()) {
    std::this_thread::yield();
  }
  CHECK_EQ(dump, "prepared");
}

// Serves 800 requests of ten ops each, on four threads, while another thread reads the results.
Snapshot run_session(bool with_torch_profiler) {
  Engine engine(kProbe, {.schedule = {.level = Level::Ops, .keep_all = true},
                         .read_stacks = [](uint64_t, bool) { return std::vector<ThreadStack>(1); }});
  callbacks::wake();
  engine.gpu().attach();
  // This step keeps tracing on, so that no launch can come before CUPTI has been switched on.
  const StepId outer = engine.tracker().begin_marked("outer", {});
  {
    const std::jthread reader([&](const std::stop_token& stop) {
      for (int round = 1; !stop.stop_requested(); ++round) {
        engine.snapshot();
        while (engine.channel()->pop()) {
        }
        std::this_thread::sleep_for(std::chrono::milliseconds(1));
        if (with_torch_profiler && round % 20 == 0) {
          engine.gpu().torch_profiler_starts();
          engine.gpu().torch_profiler_stopped();
        }
      }
    });
    std::array<std::jthread, 4> servers;
    std::ranges::generate(servers, [] { return std::jthread(serve, 200); });
  }
  engine.tracker().end_marked(outer);
  engine.stop();
  return engine.snapshot();
}

TEST_CASE("requests on many threads are all counted with each kernel once") {
  const StepTotals totals = run_session(false).totals.steps.at("request");
  CHECK_EQ(totals.steps, 800U);
  CHECK_EQ(totals.ops.series.at("aten::mm").calls, 8000U);
  CHECK_EQ(totals.kernels.series.at("gemm").calls, 8000U);
}

TEST_CASE("requests are all counted while torch.profiler comes and goes") {
  const StepTotals totals = run_session(true).totals.steps.at("request");
  CHECK_EQ(totals.steps, 800U);
  CHECK_EQ(totals.ops.series.at("aten::mm").calls, 8000U);
}

}  // namespace
}  // namespace otelprof::testing
