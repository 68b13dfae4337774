#include "assemble/generation_loops.h"

namespace otelprof {
namespace {

constexpr size_t kMaxGenerationLoops = 1024;
// An encoder's inputs can have such lengths by chance, but not this often in a row.
constexpr int64_t kPassesWithCache = 2;
constexpr int64_t kPassesWithoutCache = 3;
// An expanded tensor can claim more tokens than a sum could hold.
constexpr int64_t kLargestDimension = 16'000'000;

}  // namespace

bool GenerationLoops::continues(const Loop& loop, int64_t sequences, int64_t length) {
  // Sequences that have ended may leave the batch, and none can join it.
  if (sequences > loop.sequences || (sequences < loop.sequences && !loop.is_known)) {
    return false;
  }
  if (length == 1) {
    // Without a prompt, these may as well be the ids of a recommender's users.
    return loop.has_cache || (loop.length > 1 && loop.passes_after_prompt == 0);
  }
  // A context that has filled the model's window keeps its length.
  const bool is_full = length == loop.length && loop.is_known && loop.passes_after_prompt > 0;
  return !loop.has_cache && (length == loop.length + 1 || is_full);
}

GenerationLoops::Pass GenerationLoops::count(Loop& loop, int64_t calls) {
  loop.uncounted.output += calls * loop.sequences;
  loop.uncounted.sequences = loop.sequences;
  loop.is_known =
      loop.is_known || loop.passes_after_prompt >= (loop.has_cache ? kPassesWithCache : kPassesWithoutCache);
  return loop.is_known ? Pass{std::exchange(loop.uncounted, {}), loop.sequences * loop.context} : Pass{};
}

GenerationLoops::Pass GenerationLoops::on(ThreadId thread, const ModelCall& call) {
  if (loops_.size() >= kMaxGenerationLoops || last_models_.size() >= kMaxGenerationLoops) {
    loops_.clear();
    last_models_.clear();
  }
  last_models_[thread] = call.module;
  if (!call.has_sizes) {
    return repeat(thread, 1);
  }
  const int64_t sequences = call.sizes[0];
  const int64_t length = call.sizes[1];
  if (!call.takes_token_ids || sequences < 1 || length < 1 || sequences > kLargestDimension ||
      length > kLargestDimension) {
    loops_.erase({thread, call.module});
    return {};
  }
  Loop& loop = loops_[{thread, call.module}];
  if (continues(loop, sequences, length)) {
    loop.has_cache = length == 1;
    loop.context = loop.has_cache ? loop.context + 1 : length;
    ++loop.passes_after_prompt;
    ++loop.uncounted.decode_passes;
  } else {
    // A model whose last input led to no further pass may be scoring texts, so it must show a loop again.
    loop = {.context = length,
            .is_known = loop.is_known && loop.passes_after_prompt > 0,
            .uncounted = {.input = sequences * length}};
    loop.sequences = sequences;
    loop.length = length;
    // A prompt is counted with the pass that follows it.
    loop.uncounted.output = sequences;
    return {.context = loop.is_known ? sequences * length : 0};
  }
  loop.sequences = sequences;
  loop.length = length;
  return count(loop, 1);
}

GenerationLoops::Pass GenerationLoops::repeat(ThreadId thread, int64_t calls) {
  const auto model = last_models_.find(thread);
  const auto found = model != last_models_.end() ? loops_.find({thread, model->second}) : loops_.end();
  if (found == loops_.end() || found->second.passes_after_prompt == 0) {
    return {};
  }
  Loop& loop = found->second;
  loop.context += calls;
  loop.passes_after_prompt += calls;
  loop.uncounted.decode_passes += calls;
  return count(loop, calls);
}

}  // namespace otelprof
