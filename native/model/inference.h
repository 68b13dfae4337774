// What an inference step was asked to do, and what it shared the process with.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "model/phase_clock.h"

namespace otelprof {

struct Inference {
  void add(Nanos time, const Tokens& more) {
    if (const int64_t each = more.output / std::max<int64_t>(more.sequences, 1);
        last_first_token && each > 1) {
      decode_time += time - *last_first_token;
      decoded += each - 1;
    }
    last_first_token.reset();
    const Tokens before = tokens.value_or(Tokens{});
    tokens = {.input = before.input + more.input,
              .output = before.output + more.output,
              .sequences = std::max(before.sequences, more.sequences),
              .decode_passes = before.decode_passes + more.decode_passes};
  }

  [[nodiscard]] std::optional<Nanos> time_per_output_token() const {
    return decoded != 0 ? std::optional(decode_time / decoded) : std::nullopt;
  }

  std::string model_name;
  StepModel model;
  // A marked step can hold several generations.
  std::optional<Tokens> tokens;
  // Of a step that is one pass of a hand-written generation loop: the tokens that it attends to.
  int64_t context = 0;
  // From the start of the step.
  std::optional<Nanos> time_to_first_token;
  std::optional<Nanos> last_first_token;
  // The time after first tokens, and the tokens that one sequence gained in it.
  Nanos decode_time = 0;
  int64_t decoded = 0;
};

// Requests that ran at once, counting the step's own.
struct Concurrency {
  // The sum, over the step's time, of their number.
  double time = 0;
  int most = 0;
  int at_end = 0;
};

// The threads of a marked step. Its phases and stack samples are those of the one that leads.
struct StepThreads {
  struct Thread {
    ThreadId id = 0;
    uint64_t python_thread = 0;
  };
  // Where a generator stood when it last gave a value. Its consumer may never ask for another.
  struct Yield {
    Nanos time;
    PhaseClock phases;
  };

  Thread own;
  bool own_runs = true;
  std::vector<Thread> helpers;
  // The helper that runs the model, or 0.
  ThreadId inferring = 0;
  std::optional<Yield> yield;
};

}  // namespace otelprof
