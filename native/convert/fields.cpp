#include "convert/fields.h"

#include <utility>

#include "record/hash.h"

namespace otelprof {
namespace {

// gRPC servers take 4 MiB by default.
constexpr size_t kChunkBytes = size_t{1} << 20U;

class Fields {
 public:
  Fields(const Step& step, const TraceContext& context, SpanWriter& out)
      : step_(step), context_(context), out_(out) {}

  void write(NodeIndex index) {
    const Node& node = step_.nodes[index];
    const bool root = index == kRoot;
    out_.begin({.trace = context_.trace,
                .span = span_id(index),
                .parent = root ? step_.begin.parent.span : span_id(node.parent),
                .parent_is_remote = root && step_.begin.parent.remote,
                .name = root ? step_.name.text : node.name->text,
                .unix_start = node.start + context_.unix_offset,
                .unix_end = node.end + context_.unix_offset});
    out_.attribute("otelprof.kind", kKindLabels[otelprof::index(node.kind)]);
    if (root) {
      step_attributes();
    }
    out_.attribute("otelprof.self_time_ns", node.self);
    out_.attribute("thread.id", node.thread);
    if (node.folded != 0) {
      out_.attribute("otelprof.folded.spans", node.folded);
    }
    if (node.unfinished) {
      out_.attribute("otelprof.unfinished", true);
    }
    if (node.details != 0) {
      step_.for_each_detail(node, *this);
    }
    if (root) {
      step_outcome();
    }
    out_.end();
  }

  void operator()(const Attribute& attribute) const {
    out_.foreign_attribute(attribute.key, Encoded{attribute.value});
  }
  void operator()(const Note& note) const { out_.attribute("pytorch.compile.reason", note.text); }

 private:
  // Distinct for distinct nodes, and never 0, because `scramble` is one to one and fixes 0.
  [[nodiscard]] uint64_t span_id(NodeIndex index) const {
    return scramble((context_.span_seed >> 1U) + index + 1);
  }

  void step_attributes() {
    out_.attribute("otelprof.step.number", step_.begin.number);
    out_.attribute("otelprof.step.level", kLevelLabels[index(step_.begin.plan.level)]);
    out_.attribute("otelprof.step.keep_reason", kKeepLabels[index(context_.keep)]);
    if (step_.has_gaps || step_.records_ops != step_.fully_recorded()) {
      out_.attribute("otelprof.step.partial", true);
    }
    if (step_.failure) {
      out_.attribute("error.type", step_.failure->type);
    } else if (step_.stall) {
      stall_attributes(*step_.stall);
    } else if (step_.verdict) {
      out_.attribute("otelprof.step.cause", kCauseLabels[index(step_.verdict->cause)]);
      out_.attribute("otelprof.step.explanation", step_.verdict->explanation);
      if (!step_.verdict->stack.empty()) {
        out_.attribute("code.stacktrace", step_.verdict->stack);
      }
    }
  }

  void stall_attributes(const Stall& stall) {
    out_.attribute("error.type", "stalled");
    out_.attribute("otelprof.step.explanation", stall.explanation);
    out_.attribute("otelprof.step.open_ranges", stall.open_ranges);
    if (!step_.last_collective.empty()) {
      out_.attribute("otelprof.step.last_collective", step_.last_collective);
    }
    out_.attribute("code.stacktrace", stall.stacks);
  }

  void step_outcome() {
    if (context_.launcher.trace) {
      out_.link(context_.launcher.trace, context_.launcher.span);
    }
    if (const auto& failure = step_.failure) {
      out_.event("exception", step_.root().end + context_.unix_offset, [&](auto attribute) {
        attribute("exception.type", failure->type);
        attribute("exception.message", failure->message);
        attribute("exception.stacktrace", failure->stack);
      });
      out_.error(failure->type + ": " + failure->message);
    } else if (step_.stall) {
      out_.error(step_.stall->explanation);
    }
  }

  const Step& step_;
  const TraceContext& context_;
  SpanWriter& out_;
};

}  // namespace

std::vector<Chunk> encode_spans(const Step& step, const std::vector<NodeIndex>& nodes,
                                const TraceContext& context, SpanWriter& out) {
  std::vector<Chunk> chunks;
  Fields fields(step, context, out);
  size_t count = 0;
  for (const NodeIndex node : nodes) {
    fields.write(node);
    ++count;
    if (out.size() >= kChunkBytes || node == nodes.back()) {
      chunks.push_back({out.take(), std::exchange(count, 0)});
    }
  }
  return chunks;
}

}  // namespace otelprof
