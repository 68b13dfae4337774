#include <pybind11/stl.h>
#include <unistd.h>

#include <algorithm>
#include <memory>
#include <optional>

#include "live/tap.h"
#include "python/bindings.h"
#include "python/tracer.h"

namespace otelprof::python {
namespace {

using Seconds = std::chrono::duration<double>;
using Unlocked = py::call_guard<py::gil_scoped_release>;

struct Probe {
  const OtelprofProbe* table;
};

// A forked child inherits the engine without its thread, and perhaps with its locks held. It must
// not run the destructor.
struct DeleteInOwner {
  pid_t owner = getpid();
  void operator()(Pipeline* pipeline) const {
    if (getpid() == owner) {
      delete pipeline;
    }
  }
};
template <class T>
using Holder = std::unique_ptr<T, DeleteInOwner>;

template <class T>
T field(py::handle object, const char* name) {
  return object.attr(name).cast<T>();
}

EngineOptions options_of(py::handle options, py::handle limits, py::handle launcher, bool traces) {
  EngineOptions converted;
  const auto* level = std::ranges::find(kLevelLabels, field<std::string>(options, "level"));
  if (level != kLevelLabels.end()) {
    converted.pace.level = static_cast<Level>(level - kLevelLabels.begin());
  }
  converted.pace.budget = field<double>(options, "budget");
  converted.pace.keep_all = field<std::string>(options, "keep") == "all";
  converted.stall_after = static_cast<Nanos>(field<double>(options, "stall_after") * kSecond);
  converted.gpu = field<std::string>(options, "gpu") != "off";
  converted.convert.traces = traces;
  converted.convert.max_spans = field<size_t>(options, "max_spans");
  converted.convert.slow_factor = field<double>(options, "slow_factor");
  converted.convert.launcher = span_context_of(launcher);
  const auto limit = [&](const char* name) {
    return field<std::optional<size_t>>(limits, name).value_or(SIZE_MAX);
  };
  converted.convert.limits = {.attributes = limit("max_span_attributes"),
                              .events = limit("max_events"),
                              .value_characters = limit("max_span_attribute_length")};
  return converted;
}

Holder<Pipeline> make_pipeline(py::handle options, py::handle limits, py::handle launcher, bool traces,
                               size_t label_room) {
  EngineOptions converted = options_of(options, limits, launcher, traces);
  converted.convert.label_room = label_room;
  return Holder<Pipeline>(
      new Pipeline(converted.convert, std::make_shared<Planner>(converted.pace), 0, Counting::Everything));
}

std::unique_ptr<kineto::Replay> replay(Pipeline& pipeline, const std::shared_ptr<kineto::Profile>& profile,
                                       py::handle parent) {
  const SpanContext context = span_context_of(parent);
  const py::gil_scoped_release unlocked;
  return pipeline.replay(profile, context);
}

Holder<Engine> make_engine(Probe probe, py::handle options, py::handle limits, py::handle launcher,
                           bool traces, py::handle on_wake) {
  // The caller keeps `on_wake` alive until it has stopped the engine.
  const auto wake = [on_wake] {
    const py::gil_scoped_acquire locked;
    try {
      on_wake();
    } catch (py::error_already_set& error) {
      error.discard_as_unraisable("otelprof");
    }
  };
  EngineOptions converted = options_of(options, limits, launcher, traces);
  if (probe.table == &absent_probe()) {
    converted.pace.level = Level::Steps;
    converted.of_profiles = Counting::SamplesOnly;
  }
  return Holder<Engine>(new Engine(*probe.table, converted, wake));
}

template <class T>
std::optional<T> wait_for(Mailbox<T>& mailbox, double timeout) {
  const py::gil_scoped_release unlocked;
  return mailbox.pop(Seconds(timeout));
}

py::object next_notice(Pipeline& pipeline, double timeout) {
  const std::optional<Notice> notice = wait_for(pipeline.notices(), timeout);
  if (!notice) {
    return py::none();
  }
  if (const auto* incident = std::get_if<Incident>(&*notice)) {
    return to_python(*incident);
  }
  if (const auto* request = std::get_if<StackRequest>(&*notice)) {
    return py::cast(*request);
  }
  if (const auto* remark = std::get_if<Remark>(&*notice)) {
    return py::str(remark->text);
  }
  return py::handle(PyExc_RuntimeError)(std::get<Fault>(*notice).message);
}

py::dict snapshot(Pipeline& pipeline) {
  Snapshot taken;
  {
    const py::gil_scoped_release unlocked;
    taken = pipeline.snapshot();
  }
  return to_python(taken);
}

void answer(Engine& engine, const StackRequest& request, py::handle site, py::handle stacks) {
  const std::string site_text = utf8_of(site);
  const std::string stacks_text = utf8_of(stacks);
  const py::gil_scoped_release unlocked;
  if (request.stalled) {
    engine.report_stall(request.step, site_text, stacks_text);
  } else {
    engine.add_sighting(request.step, site_text, stacks_text);
  }
}

}  // namespace

void bind_engine(py::module_& module) {
  py::class_<Probe>(module, "Probe")
      .def(py::init([](const std::string& path) { return Probe{&tap::load_probe(path.c_str())}; }))
      .def_static("absent", [] { return Probe{&absent_probe()}; })
      .def("may_observe", [](Probe probe) { return probe.table->may_observe(); })
      .def("observe_nothing", [](Probe probe) { probe.table->observe(kOtelprofObserveNothing); });

  module.def("check_cupti", [] {
    if (cupti::Library::load().has_subscriber()) {
      throw cupti::Library::taken();
    }
  });

  py::class_<StackRequest>(module, "StackRequest")
      .def_readonly("thread", &StackRequest::python_thread)
      .def_readonly("stalled", &StackRequest::stalled);

  const py::class_<Snapshot> frozen(module, "Frozen");

  py::class_<Pipeline, Holder<Pipeline>>(module, "Pipeline")
      .def(py::init(&make_pipeline))
      .def("stop", &Pipeline::stop, Unlocked())
      .def("snapshot", snapshot)
      .def("freeze", &Pipeline::snapshot, Unlocked())
      .def("resume", &Pipeline::resume, Unlocked())
      .def("next_trace",
           [](Pipeline& pipeline, double timeout) -> py::object {
             const std::optional<Trace> trace = wait_for(pipeline.traces(), timeout);
             return trace ? py::object(to_python(*trace)) : py::none();
           })
      .def("traces_exhausted", [](Pipeline& pipeline) { return pipeline.traces().exhausted(); })
      .def(
          "wait_until_taken",
          [](Pipeline& pipeline, double timeout) {
            return pipeline.traces().wait_until_empty(Seconds(timeout));
          },
          Unlocked())
      .def("next_notice", next_notice)
      .def("notices_exhausted", [](Pipeline& pipeline) { return pipeline.notices().exhausted(); })
      .def("charge", &Pipeline::charge, Unlocked())
      .def("replay", replay, py::keep_alive<0, 1>())
      .def("replay_step", &Pipeline::replay_step, Unlocked());

  py::class_<Engine, Pipeline, Holder<Engine>>(module, "Engine")
      .def(py::init(&make_engine))
      .def("wake",
           [](Engine& /*engine*/) {
             tap::wake();
             tracer::follow_level();
           })
      .def(
          "attach_gpu", [](Engine& engine) { engine.gpu().attach(); }, Unlocked())
      .def(
          "give_way", [](Engine& engine) { engine.gpu().give_way(); }, Unlocked())
      .def(
          "rival_stopped", [](Engine& engine) { engine.gpu().rival_stopped(); }, Unlocked())
      .def("answer", answer)
      .def("capture", [](Engine& engine, int64_t steps) { engine.planner().request_deep_steps(steps); });
}

}  // namespace otelprof::python
