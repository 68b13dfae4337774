#include "session/op_rows.h"

#include <algorithm>
#include <map>
#include <tuple>
#include <unordered_map>

#include "base/json_writer.h"
#include "model/inputs.h"
#include "model/stacks.h"

namespace otelprof {
namespace {

constexpr size_t kPieceBytes = size_t{256} << 10U;
constexpr size_t kMaxCharacters = 256;

// What follows from an op's name and arguments.
struct Signature {
  std::string shapes;
  std::string dtypes;
  // The types of its tensors' devices, as in `cpu` or `cuda cpu`.
  std::string devices;
  OpCost cost;
  // In the order of their first calls.
  size_t number = 0;
};

struct Sums {
  OpTotal total;
  OpCost cost;
  // With the ops that its cost covers. Those have none of their own.
  OpTotal charged;
  // Those that Python or autograd made.
  uint64_t outer_calls = 0;
};

// What an op takes from the ranges around it. In a backward node, the first two are its forward op's.
struct Context {
  NodeIndex module = kRoot;
  const Site* site = nullptr;
  // The op that Python or autograd called.
  const Name* caller = nullptr;
  // The backward node, and the innermost range of the user's or of torch's.
  std::string_view node;
  std::string_view range;
  // Of a module's own node. See `OpRow` in Python.
  std::string_view unused_gradients;
  bool follows_forward = false;
  // The op whose cost covers it.
  Sums* costed = nullptr;
};

std::string devices_of(const std::vector<Input>& inputs) {
  std::string types;
  for (const Input& input : inputs) {
    const auto* list = std::get_if<List<Tensor>>(&input);
    const Tensor* tensor =
        list != nullptr && !list->elements.empty() ? list->elements.data() : std::get_if<Tensor>(&input);
    // A number that Python gave becomes a tensor on the host.
    if (tensor != nullptr && tensor->device.type != nullptr && (types.empty() || !tensor->sizes.empty()) &&
        types.find(tensor->device.type) == std::string::npos) {
      types.append(types.empty() ? "" : " ").append(tensor->device.type);
    }
  }
  return types;
}

std::string joined(const std::vector<std::string>& cells) {
  std::string text;
  for (const std::string& cell : cells) {
    text.append(&cell != cells.data() ? ", " : "[").append(cell);
  }
  return cells.empty() ? text : text + "]";
}

class OpTable {
 public:
  explicit OpTable(const Step& step) : step_(step), tree_(step.tree), contexts_(tree_.nodes.size()) {
    const std::vector<InferredPhase> timeline = step.phases.timeline();
    for (NodeIndex index = 1; index < tree_.nodes.size(); ++index) {
      const Node& node = tree_.nodes[index];
      inherit(index);
      if (node.kind == Kind::Op) {
        const auto part = std::ranges::upper_bound(timeline, node.start, {}, &InferredPhase::end);
        add(index, part != timeline.end() ? part->phase : Phase::Other);
      }
    }
    add_ops_without_nodes();
  }

  [[nodiscard]] std::vector<std::string> lines(std::string_view outcome,
                                               const std::vector<std::string_view>& labels) const {
    std::vector<std::string> pieces;
    for (const auto& [key, sums] : rows_) {
      const auto& [number, signature, op, caller, module, site, library_site, phase, node, range, unused] =
          key;
      if (pieces.empty() || pieces.back().size() > kPieceBytes) {
        pieces.emplace_back();
      }
      pieces.back() +=
          json_object("name", step_.name.text, "number", step_.begin.number, "outcome", outcome, "op", op,
                      "caller", caller, "shapes", signature->shapes, "dtypes", signature->dtypes, "module",
                      module, "site", site, "library_site", library_site, "phase", labels.at(index(phase)),
                      "calls", sums.total.calls, "host_ns", sums.total.self, "device_ns", sums.total.device,
                      "flops", sums.cost.flops, "bytes", sums.cost.bytes, "devices", signature->devices,
                      "backward_node", node, "range", range, "outer_calls", sums.outer_calls, "charged_calls",
                      sums.charged.calls, "charged_host_ns", sums.charged.self, "charged_device_ns",
                      sums.charged.device, "phase_ns", step_.time_in(phase), "unused_gradients", unused) +
          "\n";
    }
    return pieces;
  }

 private:
  using Text = std::string_view;
  // The signature's number comes first, so that few texts are compared.
  using Key = std::tuple<size_t, const Signature*, Text, Text, Text, Text, Text, Phase, Text, Text, Text>;

  void inherit(NodeIndex index) {
    const Node& node = tree_.nodes[index];
    Context& own = contexts_[index] = contexts_[node.parent];
    if (node.kind == Kind::Module) {
      own = {.module = index, .site = own.site, .node = own.node, .range = own.range};
      own.unused_gradients = own.node.empty() ? unused_gradients_of(index) : "";
    } else if (node.kind == Kind::Annotation) {
      own.range = node.name->text;
    } else if (node.kind == Kind::Op && node.name->text.starts_with(kAutogradEnginePrefix)) {
      own.node = Text(node.name->text).substr(node.name->text.rfind(' ') + 1);
      use_in_this_pass_ = GradientUse::Unknown;
    }
    const auto* facts = node.kind == Kind::Op ? tree_.find_detail<OpFacts>(index) : nullptr;
    if (facts != nullptr && facts->forward != kRoot) {
      own.module = contexts_[facts->forward].module;
      own.site = contexts_[facts->forward].site;
      own.follows_forward = true;
    } else if (facts != nullptr && facts->site && !own.follows_forward) {
      own.site = facts->site.get();
    }
    if (node.kind == Kind::Op &&
        (own.caller == nullptr || own.caller->text.starts_with(kAutogradEnginePrefix))) {
      own.caller = node.name;
    }
  }

  // Once an optimized module has run, those after it must still pass gradients back to it.
  Text unused_gradients_of(NodeIndex module) {
    const auto* facts = tree_.find_detail<ModuleFacts>(module);
    const GradientUse use = facts != nullptr ? facts->gradients : GradientUse::Unknown;
    use_in_this_pass_ = std::max(use_in_this_pass_, use);
    if (use_in_this_pass_ == GradientUse::Unused) {
      return "all";
    }
    return use == GradientUse::Unused ? "weights" : "";
  }

  void add(NodeIndex index, Phase phase) {
    const Node& node = tree_.nodes[index];
    Context& context = contexts_[index];
    const Signature& signature = signature_of(index);
    const Site* site = context.site;
    Sums& sums =
        rows_[{signature.number, &signature, node.name->text, context.caller->text,
               module_text(context.module), site_text(site), site != nullptr ? Text(site->library) : "",
               phase, context.node, context.range, contexts_[context.module].unused_gradients}];
    const auto* launched = tree_.find_detail<DeviceTime>(index);
    const OpTotal own{1, node.async ? 0 : node.self, launched != nullptr ? launched->time : 0};
    sums.total += own;
    seen_[node.name] += own;
    // An op's cost covers the ops that it calls.
    if (context.costed == nullptr && signature.cost.flops + signature.cost.bytes != 0) {
      sums.cost = {sums.cost.flops + signature.cost.flops, sums.cost.bytes + signature.cost.bytes};
      context.costed = &sums;
    }
    (context.costed != nullptr ? *context.costed : sums).charged += own;
    sums.outer_calls += tree_.nodes[node.parent].kind != Kind::Op ? 1 : 0;
  }

  void add_ops_without_nodes() {
    for (const auto& [name, total] : step_.ops) {
      if (const OpTotal& seen = seen_[name]; total.calls > seen.calls) {
        Sums& sums = rows_[{0, &signatures_[""], name->text, "", "", "", "", Phase::Other, "", "", ""}];
        const OpTotal rest{total.calls - seen.calls, total.self - seen.self, total.device - seen.device};
        sums.total += rest;
        sums.charged += rest;
      }
    }
  }

  const Signature& signature_of(NodeIndex index) {
    const std::string& op = tree_.nodes[index].name->text;
    const auto* facts = tree_.find_detail<OpFacts>(index);
    const auto* metadata = tree_.find_detail<Metadata>(index);
    std::string text = facts != nullptr ? facts->inputs : "";
    const bool is_live = !text.empty();
    if (is_live) {
      replace_storages(text, [](uint64_t) { return 0; });
    } else if (metadata != nullptr) {
      text = metadata->format->inputs_in(*metadata);
    }
    const auto [known, is_new] = by_inputs_.try_emplace(op + text);
    if (is_new) {
      const std::vector<Input> inputs =
          is_live || text.empty() ? decode_inputs(text) : metadata->format->decode(text);
      const InputColumns columns = describe(inputs, kMaxCharacters);
      Signature own{joined(columns.shapes), joined(columns.dtypes), devices_of(inputs),
                    cost_of_op(op, inputs), signatures_.size() + 1};
      // Calls that differ only in values, such as a slice's start, share a row.
      const std::string key = own.shapes + own.dtypes + own.devices + std::to_string(own.cost.flops) + " " +
                              std::to_string(own.cost.bytes);
      known->second = &signatures_.try_emplace(key, std::move(own)).first->second;
    }
    return *known->second;
  }

  Text module_text(NodeIndex module) {
    const auto [known, is_new] = modules_.try_emplace(module);
    return is_new && module != kRoot ? known->second = tree_.full_path_of(module) : known->second;
  }

  Text site_text(const Site* site) {
    const auto [known, is_new] = sites_.try_emplace(site);
    return is_new && site != nullptr ? known->second = site->text() : known->second;
  }

  const Step& step_;
  const Tree& tree_;
  std::vector<Context> contexts_;
  std::unordered_map<std::string, const Signature*> by_inputs_;
  std::unordered_map<std::string, Signature> signatures_;
  std::unordered_map<NodeIndex, std::string> modules_;
  std::unordered_map<const Site*, std::string> sites_;
  GradientUse use_in_this_pass_ = GradientUse::Unknown;
  OpTotals seen_;
  std::map<Key, Sums> rows_;
};

}  // namespace

std::vector<std::string> op_rows_of(const Step& step, std::string_view outcome,
                                    const std::vector<std::string_view>& phase_labels) {
  return OpTable(step).lines(outcome, phase_labels);
}

}  // namespace otelprof
