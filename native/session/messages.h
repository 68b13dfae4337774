// What the job tells its exporter, as JSON. `otelprof/model/totals.py` has the same shapes as Python types.
#pragma once

#include <string>

#include "session/converter.h"

namespace otelprof {

// The oldest step that is still open.
struct OpenStep {
  std::string name;
  int64_t number = 0;
  Progress progress;
  bool waits_for_ranks = false;
};

struct Snapshot {
  Totals totals;
  Losses losses;
  std::map<std::string, uint64_t> out_of_memory;
  SortedMap<double> work;
  // The labels of the user's own phases.
  std::vector<std::string> own_phases;
  std::map<std::string_view, Nanos> run_time;
  RunLines::ByPart run_lines;
  Nanos last_unix_activity = 0;
  // Evaluation, a checkpoint, compilation or idling, if an open step is in one.
  Phase pause = Phase::Other;
  bool stalled = false;
  std::optional<OpenStep> open_step;
  HostMemory host_memory;
  uint64_t collectives_started = 0;
  // The open marked steps, by name.
  SortedMap<uint64_t> in_flight;
  // The CPU time of otelprof's threads in the job's process.
  Nanos own_threads_cpu = 0;
  // Why recording ended early, if it did.
  std::string fault;
};

std::string to_json(const Snapshot& snapshot);
std::string to_json(const Notice& notice);
// The header of one piece of a step's op rows.
std::string to_json(const OpRows& rows, size_t piece);
// The header of one of a trace's chunks.
std::string to_json(const Trace& trace, size_t chunk);

}  // namespace otelprof
