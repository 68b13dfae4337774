// Marked steps, and what users add to a step.
#include <pybind11/stl.h>

#include <optional>

#include "python/bindings.h"
#include "python/footprint.h"
#include "python/model_calls.h"
#include "session/callbacks.h"

namespace otelprof::python {
namespace {

constexpr size_t kMaxUnitCharacters = 128;
// Together these fit one record.
constexpr size_t kMaxKeyBytes = 256;
constexpr size_t kMaxValueBytes = 8192;
constexpr size_t kMaxMessageBytes = 2048;
constexpr size_t kMaxStackBytes = 12'000;

std::optional<int64_t> as_int64(py::handle value) {
  int overflow = 1;
  const int64_t number = PyLong_Check(value.ptr()) ? PyLong_AsLongLongAndOverflow(value.ptr(), &overflow) : 0;
  return overflow == 0 ? std::optional(number) : std::nullopt;
}

// False if it is not a scalar that OpenTelemetry allows. Nothing else is turned into text, since
// the text of a tensor is its data.
bool write_scalar(ProtoWriter& out, py::handle value, const Limits& limits) {
  if (PyBool_Check(value.ptr())) {
    write_value(out, value.cast<bool>(), limits);
  } else if (const std::optional<int64_t> number = as_int64(value)) {
    write_value(out, *number, limits);
  } else if (PyFloat_Check(value.ptr())) {
    write_value(out, value.cast<double>(), limits);
  } else if (PyUnicode_Check(value.ptr())) {
    write_value(out, first_bytes(utf8_of(value), kMaxValueBytes), limits);
  } else {
    return false;
  }
  return true;
}

std::optional<std::string> encode_value(py::handle value, const Limits& limits) {
  ProtoWriter out;
  if (write_scalar(out, value, limits)) {
    return out.take();
  }
  if (!PyList_Check(value.ptr()) && !PyTuple_Check(value.ptr())) {
    return std::nullopt;
  }
  const size_t array = out.open(5);
  for (const py::handle element : value) {
    const size_t any = out.open(1);
    if (!write_scalar(out, element, limits) || out.size() > kMaxValueBytes) {
      return std::nullopt;
    }
    out.close(any);
  }
  out.close(array);
  return out.take();
}

bool add_attribute(StepId id, py::handle key, py::handle value, std::optional<size_t> max_characters) {
  const auto encoded = encode_value(value, {.value_characters = max_characters.value_or(SIZE_MAX)});
  const std::string text = PyUnicode_Check(key.ptr()) ? utf8_of(key) : "";
  if (!encoded || text.empty() || text.size() > kMaxKeyBytes) {
    return false;
  }
  Recorder::emit(StepAttribute{id, static_cast<uint32_t>(text.size())}, text + *encoded);
  return true;
}

void fail_step(StepId id, py::handle type, py::handle message, py::handle stack) {
  const std::string type_text(first_bytes(utf8_of(type), kMaxKeyBytes));
  const std::string message_text(first_bytes(utf8_of(message), kMaxMessageBytes));
  if (message_text.find("emory") != std::string::npos) {
    footprint::measure_now();
  }
  // A traceback ends with what matters most.
  std::string stack_text = utf8_of(stack);
  stack_text.erase(
      0, first_bytes(stack_text, stack_text.size() - std::min(stack_text.size(), kMaxStackBytes)).size());
  Recorder::emit(
      StepFailure{id, static_cast<uint32_t>(type_text.size()), static_cast<uint32_t>(message_text.size())},
      type_text + message_text + stack_text);
}

// One run of a marked step. It ends with its last reference at the latest, because a signal handler's
// exception can skip any Python that would have ended it.
class MarkedStep {
 public:
  MarkedStep(py::handle name, py::handle parent, bool nested, bool found) {
    if (const std::shared_ptr<StepTracker> tracker = callbacks::tracker()) {
      callbacks::wake();
      tracker_ = tracker;
      const std::string text(first_bytes(utf8_of(name), Names::kMaxBytes));
      id_ = found ? tracker->begin_found(text, span_context_of(parent))
                  : tracker->begin_marked(text, span_context_of(parent), nested);
      callbacks::share_dispatch_state();
      model_calls::keep_watching();
    }
  }

  ~MarkedStep() {
    if (const std::shared_ptr<StepTracker> current = tracker()) {
      current->end_marked(id_);
    }
  }

  MarkedStep(const MarkedStep&) = delete;
  MarkedStep& operator=(const MarkedStep&) = delete;

  // Null once the step or its session has ended, and in a forked child.
  [[nodiscard]] std::shared_ptr<StepTracker> tracker() const {
    const std::shared_ptr<StepTracker> current = id_ != 0 ? callbacks::tracker() : nullptr;
    return current == tracker_.lock() ? current : nullptr;
  }

  // 0 where `tracker` is null, and once the watchdog has ended it.
  [[nodiscard]] StepId id() const {
    const std::shared_ptr<StepTracker> current = tracker();
    return current && current->is_open(id_) ? id_ : 0;
  }

  void end() {
    const own_time::Section timed;
    if (const std::shared_ptr<StepTracker> current = tracker()) {
      footprint::measure(footprint::Occasion::StepEnd);
      current->end_marked(std::exchange(id_, 0));
    }
  }

 private:
  std::weak_ptr<StepTracker> tracker_;
  StepId id_ = 0;
};

}  // namespace

SpanContext span_context_of(py::handle context) {
  if (context.is_none()) {
    return {};
  }
  const py::object trace = context.attr("trace_id");
  return {.trace = {.high = (trace >> py::int_(64)).cast<uint64_t>(),
                    .low = PyLong_AsUnsignedLongLongMask(trace.ptr())},
          .span = context.attr("span_id").cast<uint64_t>(),
          .sampled = context.attr("sampled").cast<bool>(),
          .remote = context.attr("remote").cast<bool>(),
          .unix_start = context.attr("start_unix_ns").cast<int64_t>(),
          .ended_unix_start = context.attr("ended_start_unix_ns").cast<int64_t>(),
          .ended_unix_end = context.attr("ended_end_unix_ns").cast<int64_t>()};
}

void bind_steps(py::module_& module) {
  py::class_<MarkedStep>(module, "MarkedStep")
      .def(py::init<py::handle, py::handle, bool, bool>(), py::arg("name"), py::arg("parent"),
           py::arg("nested") = false, py::arg("found") = false)
      .def_property_readonly("id", &MarkedStep::id)
      .def("end", &MarkedStep::end);
  py::enum_<Turn>(module, "Turn")
      .value("RESUMES", Turn::Resumes)
      .value("AWAITS", Turn::Awaits)
      .value("YIELDS", Turn::Yields)
      .value("JOINS", Turn::Joins)
      .value("LEAVES", Turn::Leaves);
  module.def("take_turn", [](StepId id, Turn turn) {
    callbacks::notify_tracker(&StepTracker::take_turn, id, turn);
    if (turn == Turn::Resumes || turn == Turn::Joins) {
      callbacks::share_dispatch_state();
    }
  });
  module.def("running_step", [] {
    const std::shared_ptr<StepTracker> tracker = callbacks::tracker();
    return tracker ? tracker->running_step() : 0;
  });
  module.def("thread_trains", [] {
    const std::shared_ptr<StepTracker> tracker = callbacks::tracker();
    return tracker && tracker->thread_trains();
  });
  module.def("may_begin_step", [] {
    const std::shared_ptr<StepTracker> tracker = callbacks::tracker();
    return tracker && tracker->may_begin_step(StepTracker::kLibraryCall, 1);
  });
  module.def("in_library_call",
             [](bool begins) { callbacks::notify_tracker(&StepTracker::in_marked_block, begins); });
  module.def("name_model", [](StepId id, py::handle model, py::handle name, bool scales_with_inputs) {
    Recorder::emit(StepModel{id, reinterpret_cast<uintptr_t>(model.ptr()), scales_with_inputs},
                   first_bytes(utf8_of(name), kMaxKeyBytes));
  });
  module.def("note_first_token", [](StepId id) { Recorder::emit(FirstToken{id}); });
  module.def("note_tokens",
             [](StepId id, int64_t input, int64_t output, int64_t sequences, int64_t decode_passes) {
               Recorder::emit(Tokens{id, input, output, sequences, decode_passes});
             });
  module.def("automatic_step", [] {
    const std::shared_ptr<StepTracker> tracker = callbacks::tracker();
    return tracker ? tracker->automatic_step() : 0;
  });
  module.def("count_work", [](py::handle unit, double amount, bool from_trainer) {
    callbacks::wake();
    Recorder::emit(Work{amount, from_trainer}, first_characters(utf8_of(unit), kMaxUnitCharacters));
  });
  module.def("number_step", [](StepId id, int64_t number, bool from_trainer) {
    if (const std::shared_ptr<StepTracker> tracker = callbacks::tracker()) {
      tracker->set_number(id, number, from_trainer);
    }
  });
  module.def("add_attribute", add_attribute);
  module.def("fail_step", fail_step);
}

}  // namespace otelprof::python
