#include "trace/fields.h"

#include <functional>
#include <numeric>
#include <utility>

#include "model/inputs.h"
#include "model/stacks.h"

namespace otelprof {
namespace {

// gRPC servers take 4 MiB by default.
constexpr size_t kChunkBytes = size_t{1} << 20U;

class Fields {
 public:
  Fields(const Step& step, const TraceContext& context, SpanWriter& out)
      : step_(step), context_(context), out_(out) {}

  void write(NodeIndex index) {
    const Node& node = step_.tree.nodes[index];
    const bool root = index == kRoot;
    index_ = index;
    out_.begin({.trace = context_.trace,
                .span = span_id(index),
                .parent = root ? step_.begin.parent.span : span_id(node.parent),
                .parent_is_remote = root && step_.begin.parent.remote,
                .name = root ? step_.name.text : node.name->text,
                .unix_start = node.start + context_.unix_offset,
                .unix_end = node.end + context_.unix_offset});
    out_.attribute("otelprof.kind", kKindLabels[otelprof::index(node.kind)]);
    if (root) {
      step_attributes();
    }
    out_.attribute("otelprof.self_time_ns", node.self);
    out_.attribute("thread.id", node.thread);
    given_attribute("otelprof.folded.spans", node.folded);
    given_attribute("pytorch.async", node.async);
    given_attribute("otelprof.unfinished", node.unfinished);
    if (node.details != 0) {
      step_.tree.for_each_detail(node, std::ref(*this));
    }
    if (const auto* facts = step_.tree.find_detail<OpFacts>(index);
        facts != nullptr && facts->forward != kRoot) {
      out_.link(context_.trace, span_id(shown_for(facts->forward)));
    }
    if (root) {
      step_outcome();
      memory_events();
      if (context_.launcher.trace) {
        out_.link(context_.launcher.trace, context_.launcher.span);
      }
    }
    out_.end();
  }

  void operator()(const Attribute& attribute) const {
    out_.foreign_attribute(attribute.key, Encoded{attribute.value});
  }
  void operator()(const Note& note) const { out_.attribute("pytorch.compile.reason", note.text); }

  void operator()(const OpFacts& facts) const {
    const std::vector<Input> inputs = decode_inputs(facts.inputs);
    if (!inputs.empty()) {
      const InputColumns columns = describe(inputs, out_.limits().value_characters);
      out_.attribute("pytorch.input.shapes", columns.shapes);
      out_.attribute("pytorch.input.strides", columns.strides);
      out_.attribute("pytorch.input.dtypes", columns.dtypes);
      out_.attribute("pytorch.input.devices", columns.devices);
      out_.attribute("pytorch.input.layouts", columns.layouts);
      out_.attribute("pytorch.input.values", columns.values);
      out_.attribute("pytorch.input.tensor_ids", columns.tensor_ids);
    }
    if (facts.op.scope != nullptr) {
      out_.attribute("pytorch.scope", facts.op.scope);
    }
    given_attribute("pytorch.flops", facts.flops);
    known_attribute("pytorch.sequence_number", facts.op.sequence);
    if (facts.op.forward_thread != 0 && facts.op.forward_thread != kUnknownThread) {
      out_.attribute("pytorch.forward_thread_id", facts.op.forward_thread);
    }
    module_attributes(step_.tree.module_of(index_));
    site_attributes(facts.callers.get());
  }

  void operator()(const CollectiveFacts& facts) const {
    out_.attribute("pytorch.collective.elements", facts.collective.elements);
    out_.attribute("pytorch.collective.bytes", facts.collective.elements * facts.collective.element_size);
    out_.attribute("pytorch.collective.dtype", facts.collective.dtype);
    if (facts.collective.group_size > 0) {
      out_.attribute("pytorch.collective.group", facts.group);
      out_.attribute("pytorch.collective.group_size", facts.collective.group_size);
    }
  }

  void operator()(const ModuleFacts& facts) const {
    module_attributes(index_);
    site_attributes(facts.callers.get());
  }

  void operator()(const SampledCode& code) const {
    site_attributes(code.site);
    out_.attribute("otelprof.sampled.share", code.share);
    given_attribute("otelprof.sampled.calls", code.inner != code.site ? code.inner.shown() : "");
  }

  void operator()(const MemoryUse& use) const {
    out_.attribute("pytorch.memory.allocated_bytes", use.allocated);
    out_.attribute("pytorch.memory.freed_bytes", use.freed);
    std::vector<std::string> ids;
    for (const TensorId id : use.ids) {
      if (step_.memory.tensors.contains(id)) {
        ids.push_back(std::to_string(id));
      }
    }
    given_attribute("pytorch.memory.tensor_ids", ids);
  }

  void operator()(const DeviceWork& work) const {
    given_attribute("otelprof.launch_unknown", !work.launched && work.kind != Kind::Other);
    if (work.kind == Kind::Other) {
      return;
    }
    known_attribute("pytorch.gpu.device", work.device);
    known_attribute("pytorch.gpu.stream", work.stream);
    if (work.kind == Kind::Kernel) {
      out_.attribute("pytorch.gpu.kernel_name", work.name);
    }
    given_attribute("pytorch.gpu.collective", step_.tree.nodes[index_].name->collective_kernel);
    if (work.grid[0] >= 0) {
      out_.attribute("pytorch.gpu.grid", work.grid);
    }
    if (work.block[0] >= 0) {
      out_.attribute("pytorch.gpu.block", work.block);
    }
    known_attribute("pytorch.gpu.registers_per_thread", work.registers);
    known_attribute("pytorch.gpu.shared_memory_bytes", work.shared_bytes);
    known_attribute("pytorch.gpu.bytes", work.bytes);
  }

  void operator()(const DeviceTime& own) const { out_.attribute("pytorch.gpu.time_ns", own.time); }
  void operator()(const Metadata& metadata) const {
    metadata.format->write(metadata, step_.tree.nodes[index_], out_);
  }

 private:
  // Leaves out 0, false and what is empty.
  template <class Value>
  void given_attribute(std::string_view key, const Value& value) const {
    if (value != Value{}) {
      out_.attribute(key, value);
    }
  }

  void known_attribute(std::string_view key, int64_t value) const {
    if (value >= 0) {
      out_.attribute(key, value);
    }
  }

  [[nodiscard]] NodeIndex shown_for(NodeIndex node) const {
    while (step_.tree.nodes[node].hidden) {
      node = step_.tree.nodes[node].parent;
    }
    return node;
  }

  void module_attributes(NodeIndex module) const {
    if (const auto* facts = step_.tree.find_detail<ModuleFacts>(module)) {
      out_.attribute("pytorch.module.path",
                     facts->outermost ? std::string_view() : path_of(step_.tree.nodes[module]));
      out_.attribute("pytorch.module.class", facts->class_name);
    }
  }

  void site_attributes(const Callers* callers) const {
    if (callers != nullptr) {
      site_attributes(callers->user);
    }
  }

  void site_attributes(const Site& site) const {
    if (site.line > 0) {
      out_.attribute("code.function.name", site.function.substr(site.function.rfind('.') + 1));
      out_.attribute("code.file.path", site.file);
      out_.attribute("code.line.number", site.line);
    }
  }

  void memory_attributes(const StepMemory& memory) {
    if (memory.footprint) {
      out_.attribute("pytorch.memory.parameter_bytes", memory.footprint->parameters);
      out_.attribute("pytorch.memory.gradient_bytes", memory.footprint->gradients);
      out_.attribute("pytorch.memory.optimizer_state_bytes", memory.footprint->optimizer_state);
    }
    out_.attribute("pytorch.memory.activation_bytes", memory.activations);
    out_.attribute("pytorch.memory.peak_bytes", memory.peak);
    given_attribute("pytorch.memory.device", memory.peak != 0 ? device_name(memory.peak_device) : "");
    given_attribute("pytorch.memory.peak_op", memory.peak_op);
    given_attribute("pytorch.memory.peak_module", memory.peak_module);
  }

  void holders(const OtelprofDevice& device) {
    constexpr size_t kShown = 10;
    for (const Peak& peak : step_.memory.peaks) {
      if (peak.device.index == device.index) {
        std::vector<std::string> texts(std::min(peak.holders.size(), kShown));
        std::ranges::transform(std::span(peak.holders).first(texts.size()), texts.begin(),
                               [](const Holder& each) { return describe(each); });
        given_attribute("pytorch.memory.holders", texts);
        out_.attribute("pytorch.memory.holders_step", peak.number);
      }
    }
  }

  void memory_events() {
    if (const auto& failed_allocation = step_.memory.failed_allocation) {
      memory_event("out_of_memory", failed_allocation->request, failed_allocation->request.time);
      for (const MemoryBlock& block : failed_allocation->largest_live) {
        memory_event("live_allocation", block, failed_allocation->request.time);
      }
    }
    for (const MemoryBlock& block : step_.memory.largest) {
      memory_event("allocation", block, block.time);
    }
  }

  void memory_event(std::string_view name, const MemoryBlock& block, Nanos time) {
    out_.event(name, time + context_.unix_offset, [&](auto attribute) {
      attribute("pytorch.memory.bytes", block.bytes);
      attribute("pytorch.memory.device", device_name(block.device));
      if (!block.op.empty()) {
        attribute("pytorch.op", block.op);
      }
      if (!block.module.empty()) {
        attribute("pytorch.module.path", block.module);
      }
      if (step_.memory.tensors.contains(block.id)) {
        attribute("pytorch.tensor_id", std::to_string(block.id));
      }
    });
  }

  [[nodiscard]] uint64_t span_id(NodeIndex index) const { return context_.span_id(index); }

  void step_attributes() {
    out_.attribute("otelprof.step.number", step_.begin.number);
    out_.attribute("otelprof.step.level", kLevelLabels[index(step_.begin.plan.level)]);
    out_.attribute("otelprof.step.keep_reason", kKeepLabels[index(context_.keep)]);
    if (step_.recording.has_gaps || (step_.gpu.capture == Capture::Partial && step_.recording.records_ops) ||
        step_.recording.records_ops != step_.fully_recorded()) {
      out_.attribute("otelprof.step.partial", true);
    }
    for (const auto& [unit, amount] : step_.work) {
      out_.attribute("otelprof.work." + unit, amount);
    }
    inference_attributes(step_.inference);
    if (const InputSize& input = step_.evidence.input; input.elements != 0) {
      out_.attribute("otelprof.step.input_shape", input.shape());
      out_.attribute("otelprof.step.input_elements", input.elements);
    }
    if (step_.concurrency.most > 1) {
      out_.attribute("otelprof.step.in_flight", int64_t{step_.concurrency.most});
    }
    if (step_.recording.detail_limit != 0 && step_.memory.was_measured()) {
      memory_attributes(step_.memory);
    }
    if (const DeviceTiming& timing = step_.gpu.timing; timing.start != 0 && timing.end >= timing.start) {
      out_.attribute("pytorch.gpu.elapsed_ns", timing.end - timing.start);
      out_.attribute("pytorch.gpu.lag_ns", std::max<Nanos>(timing.end - step_.root().end, 0));
      out_.attribute("pytorch.gpu.device", int64_t{timing.device});
      const Nanos host_bound = std::reduce(timing.idle.begin(), timing.idle.end());
      if (timing.paces_step) {
        out_.attribute("pytorch.gpu.idle_ns", host_bound);
        out_.attribute("pytorch.gpu.bound", 2 * host_bound > timing.end - timing.start ? "host" : "device");
      }
    }
    if (!step_.gpu.devices.empty()) {
      out_.attribute("pytorch.gpu.busy_ns", step_.gpu.busy_time());
    }
    if (const auto& failed_allocation = step_.memory.failed_allocation) {
      out_.attribute("pytorch.memory.requested_bytes", failed_allocation->request.bytes);
      holders(failed_allocation->request.device);
      if (step_.outcome.failure ? step_.ran_out_of_memory() : !step_.outcome.stall && !step_.outcome.slow) {
        out_.attribute("otelprof.step.explanation", describe(*failed_allocation));
      }
    }
    if (step_.outcome.failure) {
      out_.attribute("error.type", step_.outcome.failure->type);

    } else if (step_.outcome.stall) {
      stall_attributes(*step_.outcome.stall);
    } else if (step_.outcome.slow) {
      out_.attribute("otelprof.step.cause", step_.outcome.slow->cause);
      out_.attribute("otelprof.step.explanation", step_.outcome.slow->explanation);
      given_attribute("code.stacktrace", step_.outcome.slow->stack);
    }
  }

  void inference_attributes(const Inference& inference) {
    given_attribute("gen_ai.request.model", inference.model_name);
    if (const std::optional<Tokens>& tokens = inference.tokens) {
      out_.attribute("gen_ai.usage.input_tokens", tokens->input);
      out_.attribute("gen_ai.usage.output_tokens", tokens->output);
    }
    known_attribute("otelprof.step.time_to_first_token_ns", inference.time_to_first_token.value_or(-1));
    known_attribute("otelprof.step.time_per_output_token_ns", inference.time_per_output_token().value_or(-1));
  }

  void stall_attributes(const Stall& stall) {
    out_.attribute("error.type", "stalled");
    out_.attribute("otelprof.step.explanation", stall.explanation);
    out_.attribute("otelprof.step.open_ranges", stall.open_ranges);
    given_attribute("otelprof.step.last_collective", step_.evidence.last_collective);
    out_.attribute("code.stacktrace", stall.stacks);
  }

  void step_outcome() {
    if (const auto& failure = step_.outcome.failure) {
      out_.event("exception", step_.root().end + context_.unix_offset, [&](auto attribute) {
        attribute("exception.type", failure->type);
        attribute("exception.message", failure->message);
        attribute("exception.stacktrace", failure->stack);
      });
      out_.error(failure->type + ": " + failure->message);
    } else if (step_.outcome.stall) {
      out_.error(step_.outcome.stall->explanation);
    }
  }

  const Step& step_;
  const TraceContext& context_;
  SpanWriter& out_;
  NodeIndex index_ = kRoot;
};

}  // namespace

std::vector<Chunk> encode_spans(const Step& step, const std::vector<NodeIndex>& nodes,
                                const TraceContext& context, SpanWriter& out) {
  std::vector<Chunk> chunks;
  Fields fields(step, context, out);
  size_t count = 0;
  for (const NodeIndex node : nodes) {
    fields.write(node);
    ++count;
    if (out.size() >= kChunkBytes || node == nodes.back()) {
      chunks.push_back({out.take(), std::exchange(count, 0)});
    }
  }
  return chunks;
}

}  // namespace otelprof
