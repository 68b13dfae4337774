// Finds loops that generate tokens by calling a model, from the shapes of the token ids that it is given.
#pragma once

#include <cstdint>
#include <map>
#include <utility>

#include "record/events.h"

namespace otelprof {

// A loop gives its model a prompt. Each later call has either one token for each sequence, since a cache
// holds the others, or all the tokens so far. Every call yields one token for each sequence.
class GenerationLoops {
 public:
  struct Pass {
    // What can be counted now. A model's first few calls are counted together, once they have shown a loop.
    Tokens tokens;
    // The tokens that the call attends to, in all its sequences. 0 until its model is known to generate.
    int64_t context = 0;
  };

  // For every call of a model with gradients off.
  Pass on(ThreadId thread, const ModelCall& call);
  // For calls that were only counted, and are like the thread's last.
  Pass repeat(ThreadId thread, int64_t calls);

 private:
  struct Loop {
    int64_t sequences = 0;
    // Of the last call's input, and of each sequence so far.
    int64_t length = 0;
    int64_t context = 0;
    int64_t passes_after_prompt = 0;
    bool has_cache = false;
    bool is_known = false;
    Tokens uncounted;
  };

  static bool continues(const Loop& loop, int64_t sequences, int64_t length);
  static Pass count(Loop& loop, int64_t calls);

  // By thread and model.
  std::map<std::pair<ThreadId, uint64_t>, Loop> loops_;
  // The model of each thread's last call.
  std::map<ThreadId, uint64_t> last_models_;
};

}  // namespace otelprof
