#include "convert/names.h"

#include <algorithm>
#include <array>
#include <vector>

#include "otlp/utf8.h"

namespace otelprof {
namespace {

using namespace std::string_view_literals;

constexpr std::array kCollectivePrefixes{"gloo:"sv, "nccl:"sv, "mpi:"sv, "ucc:"sv, "xccl:"sv};
constexpr std::array kModelOps{"aten::addmm"sv, "aten::mm"sv, "aten::bmm"sv, "aten::convolution"sv};

}  // namespace

Name::Name(std::string_view raw) : text(first_bytes(valid_utf8(raw), Names::kMaxBytes)) {
  if (raw.starts_with("enumerate(DataLoader)#")) {
    marks = Phase::Data;
  } else if (raw.starts_with(kOptimizerStepPrefix) || raw.starts_with("Optimizer.zero_grad#")) {
    marks = Phase::Optimizer;
  }
  if (const auto* label = std::ranges::find(kPhaseLabels, raw); label != kPhaseLabels.end()) {
    labels = static_cast<Phase>(label - kPhaseLabels.begin());
  }
  collective = std::ranges::any_of(kCollectivePrefixes, [&](auto prefix) { return raw.starts_with(prefix); });
  model_op = std::ranges::find(kModelOps, raw) != kModelOps.end();
}

const Name& phase_name(Phase phase) {
  // Never destroyed: the drain thread may outlive the process's static objects.
  static const auto& names = *new std::vector<Name>(kPhaseLabels.begin(), kPhaseLabels.end());
  return names[index(phase)];
}

const Name& Names::add(std::string_view raw) {
  if (table_.size() >= capacity_) {
    losses_.add("names", "table_full");
    return other_;
  }
  return table_.try_emplace(std::string(raw.substr(0, kMaxBytes)), raw).first->second;
}

void Names::forget_unused_since(Nanos time) {
  std::erase_if(table_, [time](const auto& entry) { return entry.second.last_used < time; });
}

}  // namespace otelprof
