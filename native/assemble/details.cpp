#include "assemble/details.h"

#include <algorithm>
#include <functional>
#include <numeric>

#include "base/utf8.h"
#include "model/inputs.h"

namespace otelprof {
namespace {

void count_flops(Step& step, NodeIndex index, OpFacts& facts, uint64_t flops) {
  Node& node = step.tree.nodes[index];
  const bool counted_above = step.tree.nodes[node.parent].flops_counted;
  facts.flops = flops;
  // `conv2d` only forwards to it.
  if (counted_above && node.name->text == "aten::convolution") {
    facts.flops = 0;
  }
  step.counts.flops += counted_above ? 0 : facts.flops;
  node.flops_counted = counted_above || facts.flops != 0;
}

void link_to_forward(Step& step, NodeIndex node, OpFacts& facts) {
  if (facts.op.sequence < 0) {
    return;
  }
  if (facts.op.forward_thread == 0) {
    step.tree.forward_ops[{facts.op.thread, facts.op.sequence}] = node;
  } else if (const auto found = step.tree.forward_ops.find({facts.op.forward_thread, facts.op.sequence});
             found != step.tree.forward_ops.end()) {
    facts.forward = found->second;
  }
  // The engine's range around a backward node stands for that node, as it does in torch.profiler.
  const NodeIndex parent = step.tree.nodes[node].parent;
  auto* engine = step.tree.find_detail<OpFacts>(parent);
  if (facts.op.forward_thread != 0 && engine != nullptr && engine->op.sequence < 0 &&
      step.tree.nodes[parent].name->text.starts_with(kAutogradEnginePrefix)) {
    engine->op.sequence = facts.op.sequence;
    engine->op.forward_thread = facts.op.forward_thread;
    engine->forward = facts.forward;
  }
}

// gloo gives its tensors and no more.
std::optional<CollectiveFacts> collective_of(std::string_view inputs) {
  std::optional<CollectiveFacts> facts;
  for (const Input& input : decode_inputs(inputs)) {
    if (const auto* tensor = std::get_if<Tensor>(&input); tensor != nullptr && tensor->has_sizes) {
      const int64_t before = facts ? facts->collective.elements : 0;
      const auto elements =
          std::reduce(tensor->sizes.begin(), tensor->sizes.end(), int64_t{1}, std::multiplies());
      facts = {{.elements = before + elements, .element_size = tensor->element_size, .dtype = tensor->dtype}};
    }
  }
  return facts;
}

}  // namespace

void DetailCollector::add(const Ranges::Place& place, const Stamp& stamp, const OpDescription& op) {
  if (!place.own || !reserve_details(*place.step, stamp.text.size(), losses_)) {
    return;
  }
  Step& step = *place.step;
  OpFacts facts{.op = op, .inputs = std::string(stamp.text), .callers = callers_[stamp.thread]};
  // This op is how memory that torch did not allocate, such as NumPy's, becomes a tensor.
  const bool is_new = step.tree.nodes[place.node].name->text == "aten::lift_fresh";
  const std::vector<Input> inputs = decode_inputs(facts.inputs);
  facts.scales = memory_.lifetimes().taken(inputs, stamp.time, is_new);
  memory_.note_graphs(place, facts, inputs);
  pad_ids_.learn(step, step.tree.nodes[place.node].name->text, facts.inputs);
  replace_storages(facts.inputs, [&](uint64_t address) { return memory_.identify(step, address, is_new); });
  count_flops(step, place.node, facts,
              facts.inputs.empty() ? 0 : flops_of(step.tree.nodes[place.node].name->text, facts.inputs));
  link_to_forward(step, place.node, facts);
  step.tree.add_detail(place.node, std::move(facts));
  if (step.tree.nodes[place.node].kind == Kind::Collective) {
    if (std::optional<CollectiveFacts> collective = collective_of(stamp.text)) {
      step.tree.add_detail(place.node, std::move(*collective));
    }
  }
}

void DetailCollector::add(const Ranges::Place& place, const Stamp& stamp,
                          const CollectiveDescription& collective) {
  if (place.own && reserve_details(*place.step, stamp.text.size(), losses_)) {
    place.step->tree.add_detail(place.node, CollectiveFacts{collective, valid_utf8(stamp.text)});
  }
}

void DetailCollector::add(const Ranges::Place& place, const Stamp& stamp, const ModuleClass& module) {
  if (place.own && place.step->tree.nodes[place.node].kind == Kind::Module &&
      reserve_details(*place.step, stamp.text.size(), losses_)) {
    const size_t split = stamp.text.size() - std::min<size_t>(module.model_size, stamp.text.size());
    place.step->tree.add_detail(
        place.node, ModuleFacts{valid_utf8(stamp.text.substr(0, split)), valid_utf8(stamp.text.substr(split)),
                                module.outermost, callers_[stamp.thread], module.gradients});
  }
}

void DetailCollector::add(const Ranges::Place& place, const OpMeasures& measures) {
  if (!place.own) {
    return;
  }
  if (auto* facts = measures.flops != 0 ? place.step->tree.find_detail<OpFacts>(place.node) : nullptr) {
    count_flops(*place.step, place.node, *facts, measures.flops);
  }
  if (measures.device_time > 0) {
    // Such a time includes the children's, which come later and take theirs out again.
    place.step->add_device_time(place.node, measures.device_time);
    const NodeIndex parent = place.step->tree.nodes[place.node].parent;
    if (const auto* above = place.step->tree.find_detail<DeviceTime>(parent)) {
      place.step->add_device_time(parent, -std::min(above->time, measures.device_time));
    }
  }
}

void DetailCollector::add(const Stamp& stamp, const CallSite& site) {
  Site line;
  if (site.line != 0) {
    line = {valid_utf8(stamp.text.substr(0, site.file_size)), static_cast<int32_t>(site.line),
            valid_utf8(stamp.text.substr(site.file_size))};
  }
  std::shared_ptr<const Callers>& current = callers_[stamp.thread];
  Callers next = site.is_library && current ? *current : Callers{};
  (site.is_library ? next.library : next.user) = std::move(line);
  current = next != Callers{} ? std::make_shared<Callers>(std::move(next)) : nullptr;
}

}  // namespace otelprof
