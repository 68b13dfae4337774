#include "model/step.h"

#include <algorithm>
#include <bit>
#include <tuple>

namespace otelprof {
namespace {

constexpr size_t kMaxFoldedStretches = 256;

// The forward op of a backward node that found none in its own part of the step, or the root.
NodeIndex earlier_forward_op(const Tree& earlier, const OtelprofOp& op) {
  const auto found = earlier.forward_ops.find({op.forward_thread, op.sequence});
  return op.forward_thread != 0 && found != earlier.forward_ops.end() ? found->second : kRoot;
}

// These bind every member of the tail by name, so a new member does not compile until it is merged here.
void merge(Tree& tree, Tree& tail) {
  auto& [nodes, details, detail_bytes, only_while_open, forward_ops, only_at_export] = tail;
  const auto node_offset = static_cast<NodeIndex>(tree.nodes.size()) - 1;
  const auto detail_offset = static_cast<uint32_t>(tree.details.size());
  for (auto node = nodes.begin() + 1; node != nodes.end(); ++node) {
    node->parent += node->parent != kRoot ? node_offset : 0;
    node->details += node->details != 0 ? detail_offset : 0;
    tree.nodes.push_back(*node);
  }
  for (DetailLink& link : details) {
    if (auto* facts = std::get_if<OpFacts>(&link.detail)) {
      facts->forward =
          facts->forward != kRoot ? facts->forward + node_offset : earlier_forward_op(tree, facts->op);
    }
    tree.details.push_back({std::move(link.detail), link.older != 0 ? link.older + detail_offset : 0});
  }
  for (const auto& [key, node] : forward_ops) {
    tree.forward_ops[key] = node + node_offset;
  }
  tree.detail_bytes += detail_bytes;
  tree.nodes[kRoot].end = nodes[kRoot].end;
  tree.nodes[kRoot].folded += nodes[kRoot].folded;
}

void merge(Counts& counts, const Counts& tail) {
  const auto& [ops, ranges, descriptions, model_ops, compilations, flops, backward_passes, no_grad_passes,
               graphs, optimizers, own_time] = tail;
  counts = {counts.ops + ops,
            counts.ranges + ranges,
            counts.descriptions + descriptions,
            counts.model_ops + model_ops,
            counts.compilations + compilations,
            counts.flops + flops,
            counts.backward_passes + backward_passes,
            counts.no_grad_passes + no_grad_passes,
            counts.graphs + graphs,
            counts.optimizers | optimizers,
            counts.own_time};
  counts.own_time += own_time;
}

// Kernels and events are joined to a step only after this.
void merge(DeviceActivity& gpu, const DeviceActivity& tail) {
  for (const DeviceMemory& reading : tail.memory) {
    gpu.add(reading);
  }
  gpu.timing.ends_with = tail.timing.ends_with;
  gpu.waits.insert(gpu.waits.end(), tail.waits.begin(), tail.waits.end());
  gpu.waited += tail.waited;
  gpu.in_allocator += tail.in_allocator;
  gpu.allocator_retries += tail.allocator_retries;
  gpu.capture = gpu.capture == tail.capture ? gpu.capture : Capture::Partial;
  gpu.launches_so_far += tail.launches_so_far;
}

}  // namespace

Step::Step(const Stamp& stamp, const StepBegin& begin)
    : begin(begin),
      name(stamp.text),
      tree{.nodes = {{.start = stamp.time, .end = stamp.time, .thread = stamp.thread}}},
      phases(stamp.time),
      recording{.records_ops = begin.plan.level != Level::Steps},
      progress{.last_activity = stamp.time},
      gpu{.timing = {.ends_with = begin.id}} {}

Nanos Step::device_time() const {
  if (!gpu.timing.paces_step) {
    return std::min(gpu.waited, work_time());
  }
  Nanos busy = work_time();
  for (size_t phase = 0; phase < gpu.timing.idle.size(); ++phase) {
    busy -= std::ranges::count(kPauses, static_cast<Phase>(phase)) == 0 ? gpu.timing.idle[phase] : 0;
  }
  return busy;
}

StepKind Step::kind() const {
  if (begin.origin != Origin::Train && !phases.saw_backward()) {
    const Tokens tokens = inference.tokens.value_or(Tokens{});
    // A hand-written loop gives its model a prompt, and then one token at a time.
    const ModelCall& call = evidence.input.largest;
    const bool takes_text = begin.found && call.takes_token_ids && call.sizes[1] > 1;
    return {.model = inference.model.model,
            .prefills = tokens.input != 0 || takes_text,
            .decodes = tokens.decode_passes != 0};
  }
  constexpr uint64_t kMany = StepKind::kManyPasses;
  return {counts.optimizers, std::bit_floor(counts.backward_passes),
          counts.no_grad_passes >= kMany ? kMany : std::min<uint64_t>(counts.no_grad_passes, 1)};
}

bool Step::ran_out_of_memory() const {
  return memory.failed_allocation && outcome.failure &&
         (outcome.failure->type + outcome.failure->message + outcome.failure->stack).find("emory") !=
             std::string::npos;
}

void Step::add_folded_op(const Name* op, Nanos start, const OpTotal& total) {
  if (folded_ops.empty() || folded_ops.back().marked != phases.current() ||
      folded_ops.back().inferred != phases.inferred().size()) {
    if (folded_ops.size() > kMaxFoldedStretches) {
      return;
    }
    folded_ops.push_back({start, phases.current(), phases.inferred().size()});
  }
  // The stretch past the limit stays empty, so that later phases are not added to it.
  if (folded_ops.size() <= kMaxFoldedStretches) {
    folded_ops.back().ops[op] += total;
  }
}

void Step::add_device_time(NodeIndex op, Nanos time) {
  ops[tree.nodes[op].name].device += time;
  if (auto* known = tree.find_detail<DeviceTime>(op)) {
    known->time += time;
  } else {
    tree.add_detail(op, DeviceTime{time});
  }
}

void Step::append(Step& tail) {
  evidence.append(tail.evidence);
  merge(gpu, tail.gpu);
  phases.append(tail.phases);
  adopt(tail);
}

void Step::adopt(Step& tail) {
  merge(tree, tail.tree);
  merge(counts, tail.counts);
  memory.append(tail.memory);
  for (const auto& [op, total] : tail.ops) {
    ops[op] += total;
  }
  for (FoldedOps& stretch : tail.folded_ops) {
    if (folded_ops.size() < kMaxFoldedStretches) {
      folded_ops.push_back(std::move(stretch));
    }
  }
  for (const auto& [unit, amount] : tail.work) {
    work[unit] += amount;
  }
  recording.has_gaps = recording.has_gaps || !tail.fully_recorded();
  recording.perturbed = recording.perturbed || tail.recording.perturbed;
}

}  // namespace otelprof
