// What can explain a step's time, beyond its phases, ops and kernels.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "model/host.h"
#include "model/stacks.h"
#include "record/events.h"

namespace otelprof {

struct SampleMoment {
  Nanos at = 0;
  // Since the sample before.
  Nanos time = 0;
  // A hash of the innermost line.
  size_t line = 0;
};

// The samples that found a thread at one line of the user's code.
struct StackSample {
  Site site;
  // The innermost line, if that is a library's.
  Site inner;
  std::string stack;
  // Empty for the step's own thread. Another thread is sampled only while it holds the GIL.
  std::string thread;
  Phase phase = Phase::Other;
  bool inside_op = false;
  // It was running the model, its loss or their gradients.
  bool in_model = false;
  // The sample follows a call with gradients off. If another such call comes, its phase becomes `NoGrad`.
  bool may_be_no_grad = false;
  int count = 0;
  Nanos time = 0;
  Nanos last_seen = 0;
  // What a usual step spends at this line. It is set only in a slow step.
  Nanos usual = 0;
  // The first of them, to be set against the device's work.
  std::vector<SampleMoment> moments;
};

// The first tensor of each call of a model.
struct InputSize {
  void add(const ModelCall& call);
  // For calls whose sizes were not read.
  void repeat_last(int64_t times);
  // As in `[32, 512]`.
  [[nodiscard]] std::string shape() const;

  int64_t calls = 0;
  int64_t elements = 0;
  ModelCall largest;
  int64_t last_elements = 0;
  // The calls with gradients off whose first tensor is a vector, or a batch of one.
  int64_t single_sample_passes = 0;
  bool last_was_single = false;
};

struct Collective {
  std::string group;
  // A literal.
  std::string_view kind;
  uint32_t group_size = 0;
  int64_t bytes = 0;
  Nanos start = 0;
  // 0 if it is unknown.
  Nanos time = 0;
  uint64_t ticket = 0;
};

struct Evidence {
  void add(StackSample sample);
  // Gives this phase to the samples that `may_be_no_grad`.
  void settle_samples(Phase phase);
  // The sample that is furthest over its usual time, or null: of the step's own thread, or else of the
  // others.
  [[nodiscard]] const StackSample* longest_sample(bool of_others = false) const;
  void append(const Evidence& tail);

  std::vector<StackSample> samples;
  // In the order of their launches. Those of a recorded profile are in its tree.
  std::vector<Collective> collectives;
  std::string last_collective;
  std::string compile_reason;
  InputSize input;
  // Set if an epoch began in the step, to the number of workers that were started for it.
  std::optional<int> epoch_workers;
  bool evaluated_a_loader = false;
  Padding padding;
  // Taken while the step waited for data.
  std::vector<WorkerSample> worker_samples;
  // The host's use and the sizes of memory below are set when the step is passed on.
  HostUse host;
  uint64_t resident = 0;
  uint64_t mapped = 0;
  // What the process's children hold and do not share.
  uint64_t in_children = 0;
};

}  // namespace otelprof
