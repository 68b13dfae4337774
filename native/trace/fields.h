// The one place that says which fields a span has.
#pragma once

#include <string>
#include <vector>

#include "base/hash.h"
#include "model/step.h"
#include "otlp/span_writer.h"

namespace otelprof {

// The spans of one request, as the `spans` field of a `ScopeSpans`.
struct Chunk {
  std::string spans;
  size_t count = 0;
};

struct TraceContext {
  // Distinct for distinct nodes, and never 0, because `scramble` is one to one and fixes 0.
  [[nodiscard]] uint64_t span_id(NodeIndex index) const { return scramble((span_seed >> 1U) + index + 1); }

  TraceId trace;
  // Any random number; the spans' ids follow from it.
  uint64_t span_seed = 0;
  Keep keep = Keep::No;
  Nanos unix_offset = 0;
  // The trace that launched the job.
  SpanContext launcher;
};

std::vector<Chunk> encode_spans(const Step& step, const std::vector<NodeIndex>& nodes,
                                const TraceContext& context, SpanWriter& out);

}  // namespace otelprof
