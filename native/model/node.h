// A node of a step's tree, which becomes a span if the step is exported, and the details that it can have.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "base/site.h"
#include "model/device.h"
#include "model/inputs.h"

namespace otelprof {

using NodeIndex = uint32_t;
inline constexpr NodeIndex kRoot = 0;

// The root stands for the step, and is its own parent.
struct Node {
  Nanos start = 0;
  Nanos end = 0;
  // Without the time of children that ran on its thread while it waited.
  Nanos self = 0;
  const Name* name = nullptr;
  NodeIndex parent = kRoot;
  ThreadId thread = 0;
  // Descendants that have no span of their own.
  uint32_t folded = 0;
  // One more than the index of its newest detail, or 0.
  uint32_t details = 0;
  Kind kind = Kind::Step;
  bool async = false;
  // It was cut off by the step's end, or by a stall.
  bool unfinished = false;
  // The range began in an earlier step.
  bool carried = false;
  // Its FLOPs, or an ancestor's, cover those of its descendants.
  bool flops_counted = false;
  // It was folded, and has no span.
  bool hidden = false;
  // It ran on a device, after its parent had launched it.
  bool on_device = false;

  [[nodiscard]] Nanos duration() const { return end - start; }
  [[nodiscard]] bool is_device_work() const { return on_device && kind != Kind::Other; }
};

// The time of the work that an op launched itself.
struct DeviceTime {
  Nanos time = 0;
};

class SpanWriter;
struct Collective;
struct Metadata;

class MetadataFormat {
 public:
  virtual ~MetadataFormat() = default;
  virtual void write(const Metadata& metadata, const Node& node, SpanWriter& out) = 0;
  // The part of an op's metadata that tells of its arguments, and then those.
  virtual std::string inputs_in(const Metadata& metadata) = 0;
  virtual std::vector<Input> decode(std::string_view text) = 0;
  // Fills in what it says of a collective's group and size, where those are not known yet.
  virtual void complete(const Metadata& metadata, Collective& collective) = 0;
};

// A source's own metadata, left as text until the span is exported. The source keeps it alive.
struct Metadata {
  MetadataFormat* format = nullptr;
  std::string_view text;
  std::string_view category;
};

// An attribute that the user gave, with its value as an encoded `AnyValue`.
struct Attribute {
  std::string key;
  std::string value;
};

struct Note {
  std::string text;
};

// The lines that led to an op, a module's call or an allocation. Either may be empty.
struct Callers {
  // The innermost line of the user's code.
  Site user;
  // The innermost line that the user's has called in a library other than torch.
  Site library;

  auto operator<=>(const Callers&) const = default;
};

// What level `deep` knows of an op.
struct OpFacts {
  OtelprofOp op{};
  // As recorded, but with each tensor's id in place of its address.
  std::string inputs;
  std::shared_ptr<const Callers> callers;
  uint64_t flops = 0;
  // The op that made this backward node, or the root.
  NodeIndex forward = kRoot;
  // Whether its tensors grow with the batch, if it has any.
  std::optional<bool> scales;
};

struct CollectiveFacts {
  OtelprofCollective collective{};
  std::string group;
};

struct ModuleFacts {
  std::string class_name;
  // The class of the model to which the path is relative. It is empty in a recorded profile.
  std::string model;
  bool outermost = false;
  std::shared_ptr<const Callers> callers;
  GradientUse gradients = GradientUse::Unknown;
};

// The line at which a span's stack samples were most often. See `StackSample`.
struct SampledCode {
  Site site;
  Site inner;
  double share = 0;
};

using TensorId = uint64_t;

// A node's own, without its children's.
struct MemoryUse {
  uint64_t allocated = 0;
  uint64_t freed = 0;
  std::vector<TensorId> ids;
};

// Kept outside `Node`, because few nodes have any. `fields.cpp` says which span fields each alternative
// gives.
using Detail = std::variant<Attribute, Note, OpFacts, CollectiveFacts, ModuleFacts, MemoryUse, DeviceWork,
                            DeviceTime, Metadata, SampledCode>;

struct DetailLink {
  Detail detail;
  uint32_t older = 0;
};

}  // namespace otelprof
