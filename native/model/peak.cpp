#include "model/peak.h"

#include <algorithm>
#include <functional>
#include <map>
#include <numeric>
#include <tuple>

#include "base/units.h"
#include "model/stacks.h"

namespace otelprof {
namespace {

constexpr size_t kMaxHolders = 24;
constexpr Nanos kCurvePoints = 64;

using Blocks = std::vector<const Lifetime*>;

// As in `blocks.3`. Empty outside numbered layers.
std::string_view layer_of(std::string_view module) {
  const size_t digit = module.find_first_of("0123456789");
  if (digit == std::string_view::npos) {
    return "";
  }
  const size_t end = std::min(module.find('.', digit), module.size());
  if (digit == 0 || module[digit - 1] == '.') {
    return module.substr(0, end);
  }
  const std::string_view inner = layer_of(module.substr(end));
  return inner.empty() ? inner : module.substr(0, end + inner.size());
}

std::vector<Holder> holders_among(const Blocks& live) {
  std::map<std::tuple<Category, std::string, std::string, std::string>, Holder> grouped;
  for (const Lifetime* block : live) {
    // The line that made a parameter, or its gradient, is not what holds it.
    const bool has_line = block->category >= Category::Activations;
    Holder own{.category = block->category, .op = has_line ? block->op : ""};
    if (has_line && block->callers) {
      own.site = block->callers->user;
      own.library_site = block->callers->library;
    }
    Holder& holder = grouped.try_emplace({own.category, own.site.key(), own.library_site.key(), own.op}, own)
                         .first->second;
    holder.bytes += block->bytes;
    ++holder.blocks;
    if (has_line && block->bytes > holder.largest) {
      std::tie(holder.largest, holder.module, holder.shape) =
          std::tie(block->bytes, block->module, block->shape);
    }
  }
  std::vector<Holder> holders;
  holders.reserve(grouped.size());
  for (auto& [key, holder] : grouped) {
    holders.push_back(std::move(holder));
  }
  std::ranges::sort(holders, std::greater(), &Holder::bytes);
  std::map<Category, Holder> rest;
  for (; holders.size() > kMaxHolders; holders.pop_back()) {
    Holder& sum = rest.try_emplace(holders.back().category, Holder{holders.back().category}).first->second;
    sum.bytes += holders.back().bytes;
    sum.blocks += holders.back().blocks;
  }
  for (const auto& [category, sum] : rest) {
    holders.insert(std::ranges::upper_bound(holders, sum.bytes, std::greater(), &Holder::bytes), sum);
  }
  return holders;
}

void add_layers(const Blocks& live, Peak& peak) {
  std::map<std::string_view, uint64_t> layers;
  for (const Lifetime* block : live) {
    if (const std::string_view layer = layer_of(block->module);
        block->category == Category::Activations && !layer.empty()) {
      peak.in_layers += block->bytes;
      peak.in_one_layer = std::max(peak.in_one_layer, layers[layer] += block->bytes);
    }
  }
}

Peak peak_among(const Blocks& blocks, Nanos start, Nanos end) {
  // At one time, frees come first.
  std::vector<std::tuple<Nanos, bool, const Lifetime*>> changes;
  for (const Lifetime* block : blocks) {
    changes.emplace_back(block->from, true, block);
    changes.emplace_back(block->until, false, block);
  }
  std::ranges::sort(changes);
  Peak peak{.device = blocks.front()->device, .duration = end - start};
  MemoryPoint now;
  Nanos top_time = INT64_MIN;
  const Nanos width = (peak.duration / kCurvePoints) + 1;
  for (const auto& [time, allocates, block] : changes) {
    if (time == INT64_MAX) {
      break;
    }
    const uint64_t change = allocates ? block->bytes : -block->bytes;
    now.offset = std::clamp(time, start, end) - start;
    now.bytes[index(block->category)] += change;
    now.scaling += block->scales ? change : 0;
    if (peak.curve.empty() || peak.curve.back().offset / width != now.offset / width) {
      peak.curve.push_back(now);
    } else if (now.total() > peak.curve.back().total()) {
      peak.curve.back() = now;
    }
    if (now.total() > peak.top.total()) {
      std::tie(peak.top, peak.op, peak.module, top_time) = std::tie(now, block->op, block->module, time);
    }
  }
  Blocks live = blocks;
  std::erase_if(live, [&](const Lifetime* each) { return each->from > top_time || each->until <= top_time; });
  peak.holders = holders_among(live);
  add_layers(live, peak);
  return peak;
}

}  // namespace

uint64_t MemoryPoint::total() const { return std::reduce(bytes.begin(), bytes.end()); }

std::vector<Peak> peaks_of(std::span<const Lifetime> blocks, Nanos start, Nanos end) {
  std::map<int32_t, Blocks> by_device;
  for (const Lifetime& block : blocks) {
    if (block.bytes != 0 && block.from < block.until) {
      by_device[block.device.index].push_back(&block);
    }
  }
  std::vector<Peak> peaks;
  peaks.reserve(by_device.size());
  for (const auto& [device, own] : by_device) {
    peaks.push_back(peak_among(own, start, end));
  }
  return peaks;
}

void keep_highest(std::vector<Peak>& kept, const std::vector<Peak>& more) {
  for (const Peak& peak : more) {
    const auto known =
        std::ranges::find(kept, peak.device.index, [](const Peak& each) { return each.device.index; });
    if (known == kept.end()) {
      kept.push_back(peak);
    } else if (peak.top.total() >= known->top.total()) {
      *known = peak;
    }
  }
}

std::string describe(const Holder& holder) {
  const Site& site = holder.library_site.empty() ? holder.site : holder.library_site;
  return format_bytes(holder.bytes) + " of " + kCategoryLabels[index(holder.category)] +
         (site.empty() ? "" : " at " + site.shown());
}

}  // namespace otelprof
