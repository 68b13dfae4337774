#include "sources/kineto/profile.h"

#include <algorithm>
#include <array>
#include <cctype>

#include "sources/kineto/members.h"

namespace otelprof::kineto {
namespace {

constexpr size_t kArenaBlock = size_t{1} << 20U;

Kind kind_of(std::string category) {
  // The capitalised names are those of 2022 and before.
  std::ranges::transform(category, category.begin(), [](unsigned char c) { return std::tolower(c); });
  constexpr std::array<std::pair<std::string_view, Kind>, 12> kKinds{{
      {"cpu_op", Kind::Op},
      {"operator", Kind::Op},
      {"user_annotation", Kind::Annotation},
      {"python_function", Kind::Python},
      {"runtime", Kind::Runtime},
      {"kernel", Kind::Kernel},
      {"mtia_ccp_events", Kind::Kernel},
      {"hpu_op", Kind::Kernel},
      {"gpu_memcpy", Kind::Memcpy},
      {"memcpy", Kind::Memcpy},
      {"gpu_memset", Kind::Memset},
      {"memset", Kind::Memset},
  }};
  if (category.ends_with("_runtime") || category.ends_with("_driver")) {
    return Kind::Runtime;
  }
  const auto* found = std::ranges::find(kKinds, category, [](const auto& entry) { return entry.first; });
  return found != kKinds.end() ? found->second : Kind::Other;
}

Kind refined(Kind kind, std::string_view name) {
  // MTIA files its copies, and the marks on its streams, with its kernels.
  if (kind == Kind::Kernel && (name == "dma_request" || name == "event_record" || name == "event_wait")) {
    return name == "dma_request" ? Kind::Memcpy : Kind::Other;
  }
  // Older releases file user ranges under ops.
  if (kind == Kind::Op && !name.starts_with("aten::") &&
      (name.starts_with(kStepPrefix) || phase_marked_by(name) != Phase::Other || names_collective(name))) {
    return Kind::Annotation;
  }
  return kind == Kind::Python && name.starts_with(kModulePrefix) ? Kind::Module : kind;
}

}  // namespace

bool Activity::is_backward_node() const {
  const std::string_view text = *name;
  return kind == Kind::Op &&
         (text.starts_with(kAutogradEnginePrefix) || text.starts_with("torch::autograd::") ||
          text.substr(0, text.find_last_not_of("0123456789") + 1).ends_with("Backward"));
}

Activity& Profile::add(Activity activity, const Value& category, const Value& name,
                       std::string_view metadata) {
  activity.order = activities.size() + 1;
  activity.name = intern(name);
  activity.category = intern(category);
  auto known = kinds_.find(*activity.category);
  if (known == kinds_.end()) {
    known = kinds_.emplace(*activity.category, kind_of(*activity.category)).first;
    for (const char* type : {"xpu", "mtia", "hpu"}) {
      device_type = activity.category->starts_with(type) ? type : device_type;
    }
  }
  activity.kind = refined(known->second, *activity.name);
  // A collective on the host runs beside the job, on its library's own threads.
  activity.async =
      activity.async || (activity.kind == Kind::Annotation && activity.name->starts_with("gloo:"));
  activity.metadata = keep(metadata);
  const bool whole = for_each_member(metadata, [&](std::string_view key, const Value& value) {
    if (key == "correlation") {
      activity.correlation = value.integer().value_or(0);
    } else if (key == "External id" || key == "external id") {
      activity.external_id = value.integer().value_or(0);
    } else if (key == "Sequence number") {
      activity.sequence = value.integer().value_or(-1);
    } else if (key == "Fwd thread id") {
      activity.backward = value.integer().value_or(0) != 0;
    } else if (key == "Input Dims" || key == "Addr" || key == "Python id") {
      deep = true;
    } else if (key == "Task Type" && activity.kind == Kind::Other &&
               (value.text.starts_with("AI_") || value.text.starts_with("MIX_"))) {
      // Ascend's kernels have no category, and their lane is not numbered for their device.
      activity.kind = Kind::Kernel;
      activity.process = 0;
      device_type = "npu";
    }
  });
  unreadable += whole ? 0 : 1;
  if ((activity.kind != Kind::Other && !activity.is_device_work()) || activity.is_allocation() ||
      activity.is_failed_allocation()) {
    hosts_.insert(activity.process);
    origin.process = origin.process.value_or(activity.process);
  }
  return activities.emplace_back(activity);
}

const std::string* Profile::intern(const Value& text) {
  auto found = texts_.find(text.text);
  if (found == texts_.end()) {
    found = texts_.emplace(text.text, text.characters()).first;
  }
  return &found->second;
}

std::string_view Profile::keep(std::string_view text) {
  if (arena_.empty() || arena_.back().size() + text.size() > arena_.back().capacity()) {
    arena_.emplace_back().reserve(std::max(kArenaBlock, text.size()));
  }
  return std::string_view(arena_.back().append(text)).substr(arena_.back().size() - text.size());
}

void Profile::move_calls_to_devices() {
  std::unordered_set<int64_t> devices;
  std::unordered_set<int64_t> with_ops;
  for (const Activity& each : activities) {
    if (each.is_device_work() || each.kind == Kind::Op) {
      (each.is_device_work() ? devices : with_ops).insert(each.process);
    }
  }
  std::erase_if(devices, [&](int64_t each) { return with_ops.empty() || with_ops.contains(each); });
  for (Activity& each : activities) {
    if (each.kind == Kind::Runtime && devices.contains(each.process)) {
      each.kind = Kind::Other;
      hosts_.erase(each.process);
      origin.process = origin.process == each.process ? *with_ops.begin() : origin.process;
    }
  }
}

void Profile::shift(Nanos offset) {
  for (Activity& activity : activities) {
    activity.start += offset;
    activity.end += offset;
  }
}

std::string_view Profile::why_no_kernels() const {
  if (std::ranges::any_of(activities, &Activity::is_device_work)) {
    return "";
  }
  std::string_view why;
  for (const Activity& activity : activities) {
    if (*activity.category == "cuda_profiler_range") {
      return "range_profiler";
    }
    if (!is_host(activity) && activity.end > activity.start && *activity.category != "overhead" &&
        !activity.category->starts_with("gpu_user")) {
      why = "unknown_device_events";
    } else if (why.empty() && activity.kind == Kind::Runtime &&
               activity.name->find("Launch") != std::string::npos) {
      why = "no_kernels";
    }
  }
  return why;
}

Nanos Profile::end() const {
  return activities.empty() ? 0 : std::ranges::max(activities, {}, &Activity::end).end;
}

}  // namespace otelprof::kineto
