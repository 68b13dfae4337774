// What `otelprof/hooks` installs in torch. Those on the path of every step use Python's C API: they
// cost less, and have no Python frame for torch.compile to trace.
#include <algorithm>
#include <bit>
#include <utility>

#include "python/batch_sizes.h"
#include "python/bindings.h"
#include "python/footprint.h"
#include "python/found_steps.h"
#include "python/guard.h"
#include "python/model_calls.h"
#include "python/model_methods.h"
#include "python/padding.h"
#include "python/patch.h"
#include "session/callbacks.h"
#include "session/termination.h"

namespace otelprof::python {
namespace {

// Guarded by the GIL.
bool stepped_in_backward = false;
// An `otelprof.hooks.updates.Updates`, for as long as the job has no optimizer.
PyObject* ends_step_by_hand = nullptr;
// An `otelprof.hooks.training_loops.TrainingLoops`, and the backward passes since it was given.
PyObject* loop_finder = nullptr;
uint64_t passes_seen = 0;
// Stands for the optimizer of a job that updates its parameters by hand.
constexpr uint64_t kNoOptimizer = 1;

using callbacks::notify_tracker;

// The first pass may be a warm-up outside the loop, and another loop may follow. False if Python has raised.
bool find_training_loops() {
  if (loop_finder == nullptr || !std::has_single_bit(++passes_seen) || callbacks::is_compiling()) {
    return true;
  }
  static PyObject* const method = PyUnicode_InternFromString("find");
  PyObject* answer = call_guarded(method, {loop_finder});
  Py_XDECREF(answer);
  return answer != nullptr;
}

PyObject* run_backward(const Call& call) {
  if (!find_training_loops()) {
    return nullptr;
  }
  const bool is_nested = callbacks::in_backward() && found_steps::is_in_graph_task();
  bool is_updated_by_hand = false;
  if (ends_step_by_hand != nullptr && call.positional() > 3 && call.arguments[3] == Py_False && !is_nested) {
    static PyObject* const method = PyUnicode_InternFromString("ends_step");
    PyObject* answer = call_guarded(method, {ends_step_by_hand, call.arguments[0],
                                             model_calls::last_was_training() ? Py_True : Py_False});
    if (answer == nullptr) {
      return nullptr;
    }
    is_updated_by_hand = answer == Py_True;
    Py_DECREF(answer);
  }
  // Gradients may have been dropped since the forward pass began.
  if (callbacks::deep() && !callbacks::in_backward()) {
    footprint::measure(footprint::Occasion::Backward);
  }
  model_methods::note_backward();
  callbacks::begin_phase(Phase::Backward, is_nested);
  if (model_calls::take_input_needs_gradient()) {
    notify_tracker(&StepTracker::optimises_input);
  }
  PyObject* result = call.run();
  if (is_updated_by_hand && result != nullptr) {
    notify_tracker(&StepTracker::optimizer_stepped, kNoOptimizer);
    model_calls::keep_watching();
    stepped_in_backward = true;
  }
  // Optimizers that stepped inside the pass end a step with it.
  const bool ends_step = result != nullptr && std::exchange(stepped_in_backward, false);
  if (ends_step) {
    footprint::measure(footprint::Occasion::StepEnd);
  }
  callbacks::end_phase(Phase::Backward);
  return result;
}

void optimizer_stepped(PyObject* optimizer) {
  const own_time::Section timed;
  callbacks::wake();
  Py_CLEAR(ends_step_by_hand);
  model_calls::note_training();
  model_calls::keep_watching();
  footprint::note_optimizer(optimizer);
  // Inside a backward pass there may be an optimizer for each parameter, so that is measured once.
  stepped_in_backward = callbacks::in_backward();
  const uint64_t id = reinterpret_cast<uintptr_t>(optimizer);
  if (!stepped_in_backward && footprint::is_due()) {
    if (const std::shared_ptr<StepTracker> tracker = callbacks::tracker();
        tracker && !tracker->expects_optimizer_after(id)) {
      footprint::measure(footprint::Occasion::StepEnd);
    }
  }
  notify_tracker(&StepTracker::optimizer_stepped, id);
}

// The original is only for torch.compile to trace.
PyObject* after_optimizer_step(const Call& call) {
  if (call.positional() > 0) {
    optimizer_stepped(call.arguments[0]);
  }
  Py_RETURN_NONE;
}

PyObject* fetch_batch(const Call& call) {
  PyObject* batch = call.run();
  if (batch != nullptr && callbacks::awake()) {
    padding::note_fetched(batch);
    if (call.positional() > 0) {
      batch_sizes::note_fetched(call.arguments[0], batch);
    }
  } else if (batch == nullptr) {
    // A loader with persistent workers keeps its iterator.
    notify_tracker(&StepTracker::loader_ended);
  }
  return batch;
}

PyObject* on_garbage_collection(PyObject* /*self*/, PyObject* const* arguments, Py_ssize_t count) {
  if (count > 0 && PyUnicode_Check(arguments[0]) &&
      PyUnicode_CompareWithASCIIString(arguments[0], "start") == 0) {
    callbacks::begin_phase(Phase::Gc);
  } else {
    callbacks::end_phase(Phase::Gc);
  }
  Py_RETURN_NONE;
}

PyObject* on_loader_dropped(PyObject* /*self*/, PyObject* reference) {
  Py_DECREF(reference);
  if (callbacks::connected()) {
    Recorder::emit(LoaderEdge{false});
    notify_tracker(&StepTracker::loader_ended);
  }
  Py_RETURN_NONE;
}

// No exception can arrive between its ends and its block, and leave the phase open.
struct PhaseBlock {
  Phase phase;
};

Phase phase_of(std::string_view label) {
  const auto* found = std::ranges::find(kPhaseLabels, label);
  if (found == kPhaseLabels.end()) {
    throw py::value_error("no phase is called " + std::string(label));
  }
  return static_cast<Phase>(found - kPhaseLabels.begin());
}

}  // namespace

const OtelprofProbe& absent_probe() {
  static constexpr OtelprofProbe kAbsent{[] { return true; },
                                         [](OtelprofObserve) {},
                                         [](int) {},

                                         []() -> const void* { return nullptr; },
                                         [](const void*) { return false; },
                                         [](int, OtelprofDeviceMemory*) { return false; },
                                         [](int) { return OtelprofStream{}; },
                                         [](bool) {}};
  return kAbsent;
}

void bind_hooks(py::module_& module) {
  static PyMethodDef collection = method("on_garbage_collection", on_garbage_collection, METH_FASTCALL);

  static PyMethodDef loader_dropped = method("on_loader_dropped", on_loader_dropped, METH_O);

  module.attr("BACKWARD_HOOK") = as_python_object(run_backward);
  module.attr("FETCH_HOOK") = as_python_object(fetch_batch);
  module.attr("on_garbage_collection") = builtin(collection, py::none());
  module.def("begin_phase", [](std::string_view label) { callbacks::begin_phase(phase_of(label)); });
  module.def("end_phase", [](std::string_view label) { callbacks::end_phase(phase_of(label)); });
  py::class_<PhaseBlock>(module, "PhaseBlock")
      .def(py::init([](std::string_view label) { return PhaseBlock{phase_of(label)}; }))
      .def("__enter__", [](PhaseBlock block) { callbacks::begin_phase(block.phase); })
      .def("__exit__",
           [](PhaseBlock block, const py::args& /*error*/) { callbacks::end_phase(block.phase); });
  module.def("begin_range", [](uint64_t token, py::handle name) {
    callbacks::core().begin_user_range(token, utf8_of(name).c_str(), false);
  });
  module.def("end_range", [](uint64_t token, py::handle name) {
    callbacks::core().end_user_range(token, utf8_of(name).c_str());
  });
  module.def("perturb_step", [] { Recorder::emit(Perturbation{}); });
  module.def("in_backward", callbacks::in_backward);
  module.def("note_range", [](py::handle text) { Recorder::emit(RangeNote{}, utf8_of(text)); });
  module.def("begin_own_phase", [](uint64_t token, py::handle name) {
    if (callbacks::awake()) {
      notify_tracker(&StepTracker::reached, Edge::PhaseChanges);
      notify_tracker(&StepTracker::in_marked_block, true);
      Recorder::emit(RangeBegin{token, Kind::Phase}, utf8_of(name));
    }
  });
  module.def("end_own_phase", [](uint64_t token) {
    if (callbacks::awake()) {
      Recorder::emit(RangeEnd{token, false});
      notify_tracker(&StepTracker::in_marked_block, false);
      notify_tracker(&StepTracker::reached, Edge::PhaseChanges);
    }
  });
  module.def("note_loader", [](py::handle iterator, int32_t workers) {
    if (callbacks::connected()) {
      Recorder::emit(LoaderEdge{true, workers});
      // The callback owns the reference, which must outlive the iterator.
      if (PyWeakref_NewRef(iterator.ptr(), builtin(loader_dropped, py::none()).ptr()) == nullptr) {
        PyErr_Clear();
      }
    }
  });
  module.def("wait_for_task", [](bool waits) {
    notify_tracker(&StepTracker::wait_for_task, waits);
    termination::delay(waits && callbacks::awake());
  });
  module.def("go_idle", [] {
    if (callbacks::awake()) {
      Recorder::emit(WentIdle{});
    }
  });
  module.def("find_loops_with", [](const py::object& finder) {
    Py_XSETREF(loop_finder, finder.is_none() ? nullptr : finder.inc_ref().ptr());
    passes_seen = 0;
  });
  module.def("find_updates_with", [](const py::object& ends_step) {
    Py_XSETREF(ends_step_by_hand, ends_step.is_none() ? nullptr : ends_step.inc_ref().ptr());
  });
  module.def("begin_graph", [](uint64_t graph) { notify_tracker(&StepTracker::begin_graph, graph); });
  module.def("end_graph", [](uint64_t id) {
    const std::shared_ptr<StepTracker> tracker = callbacks::tracker();
    const StepTracker::Graph graph = tracker ? tracker->end_graph(id) : StepTracker::Graph{};
    return std::pair(graph.has_backward, graph.optimizer);
  });
  module.def("replay_graph", [](bool has_backward) {
    callbacks::wake();
    notify_tracker(&StepTracker::replay_graph, has_backward);
  });
  module.def("end_training_step",
             [](uint64_t optimizer) { notify_tracker(&StepTracker::optimizer_stepped, optimizer); });
  module.def("updated_by_hand", [] { notify_tracker(&StepTracker::optimizer_stepped, kNoOptimizer); });
  module.def("optimizer_built", [](bool is_done) {
    callbacks::wake();
    notify_tracker(&StepTracker::optimizer_built, is_done);
    model_calls::keep_watching(true);
  });
  module.def("scaler_updated", [] { notify_tracker(&StepTracker::scaler_updated); });
  module.def("optimizer_stepped", [](py::handle optimizer) { optimizer_stepped(optimizer.ptr()); });
  module.attr("OPTIMIZER_HOOK") = as_python_object(after_optimizer_step);
}

}  // namespace otelprof::python
