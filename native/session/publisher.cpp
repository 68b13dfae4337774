#include "session/publisher.h"

#include <algorithm>
#include <utility>

#include "base/json_writer.h"

namespace otelprof {
namespace {

// The assembler holds a step for up to 150 ms, so a step is published within half a second of its end.
constexpr Nanos kTotalsPeriod = 200 * kMillisecond;
// Traces leave this much of the queue to other messages.
constexpr size_t kReserve = Channel::kQueueBytes / 8;
constexpr size_t kLargestChunk = Channel::kQueueBytes / 2;
// At a stop, traces that have found no room by then are dropped, so that the exporter has time to finish.
constexpr Nanos kLongestHandOver = 3 * kSecond;
// The same for a flush, whose caller waits less.
constexpr Nanos kLongestFlush = kSecond / 2;

bool fits_channel(const OpRows& rows) {
  return std::ranges::all_of(rows.pieces, [&](const std::string& piece) {
    return rows.step.size() + piece.size() <= kLargestChunk;
  });
}

}  // namespace

const std::shared_ptr<Channel>& Publisher::channel() {
  if (!channel_) {
    channel_ = Channel::create(exporter_.is_wanted());
    channel_->set(Channel::Slot::Job, job_);
  }
  return channel_;
}

void Publisher::describe(std::string job) {
  job_ = std::move(job);
  if (channel_) {
    channel_->set(Channel::Slot::Job, job_);
  }
}

void Publisher::start_exporter() {
  if (!wanted_) {
    publish_totals();
    channel()->control().exporter = Channel::Stage::Starting;
    wanted_ = true;
  }
}

void Publisher::publish_totals() {
  push_rows();
  Snapshot snapshot = snapshot_();
  while (true) {
    if (snapshot.totals.keep_details_of(detailed_names_)) {
      converter_.losses().add("totals", "too_large");
      snapshot.losses = converter_.losses();
    }
    if (channel()->set(Channel::Slot::Totals, to_json(snapshot)) || detailed_names_ == 0) {
      return;
    }
    detailed_names_ = std::min(detailed_names_, snapshot.totals.steps.size()) / 2;
  }
}

void Publisher::push_rows() {
  if (const Converter::Rows rows = converter_.take_rows();
      rows.count != 0 && !channel()->push(json_object("rows", rows.count), rows.text, kReserve / 2)) {
    converter_.losses().add("history_rows", "queue_full", rows.count);
  }
}

void Publisher::supervise(Nanos now, bool urgent) {
  given_up_ = given_up_ || !exporter_.keep_running(*channel_, now, urgent);
}

bool Publisher::publish(Nanos now) {
  if (converter_.has_results()) {
    start_exporter();
  }
  if (!wanted_) {
    return true;
  }
  // Totals go first, so that a step which is logged has been counted.
  if (now >= totals_due_ || !converter_.notices().empty()) {
    totals_due_ = now + kTotalsPeriod;
    publish_totals();
    supervise(now, false);
  }
  while (const std::optional<Notice> notice = converter_.notices().pop()) {
    if (!channel_->push(to_json(*notice), {})) {
      converter_.losses().add("notices", "queue_full");
    }
  }
  if (given_up_) {
    drop_traces("exporter_died");
    drop_op_rows("exporter_died");
  }
  return push_traces() && push_op_rows();
}

bool Publisher::push_op_rows() {
  for (; op_rows_ || (op_rows_ = converter_.op_rows().pop()); op_rows_.reset()) {
    if (!fits_channel(*op_rows_)) {
      converter_.losses().add("recorded_steps", "too_large");
      continue;
    }
    for (; next_piece_ < op_rows_->pieces.size(); ++next_piece_) {
      if (!channel_->push(to_json(*op_rows_, next_piece_), op_rows_->pieces[next_piece_], kReserve)) {
        return false;
      }
    }
    next_piece_ = 0;
  }
  return true;
}

void Publisher::drop_op_rows(std::string_view reason) {
  for (next_piece_ = 0; op_rows_ || (op_rows_ = converter_.op_rows().pop()); op_rows_.reset()) {
    converter_.losses().add("recorded_steps", reason);
  }
}

bool Publisher::push_traces() {
  while (trace_ || (trace_ = converter_.traces().pop())) {
    for (; next_chunk_ < trace_->chunks.size(); ++next_chunk_) {
      const Chunk& chunk = trace_->chunks[next_chunk_];
      if (chunk.spans.size() > kLargestChunk) {
        converter_.losses().add("spans", "too_large", chunk.count);
      } else if (!channel_->push(to_json(*trace_, next_chunk_), chunk.spans, kReserve)) {
        return false;
      }
    }
    trace_.reset();
    next_chunk_ = 0;
  }
  return true;
}

void Publisher::drop_traces(std::string_view reason) {
  while (trace_ || (trace_ = converter_.traces().pop())) {
    for (size_t chunk = std::exchange(next_chunk_, 0); chunk < trace_->chunks.size(); ++chunk) {
      converter_.losses().add("spans", reason, trace_->chunks[chunk].count);
    }
    trace_.reset();
  }
}

bool Publisher::has_anything() const {
  return wanted_ || !converter_.totals().steps.empty() || converter_.has_results();
}

void Publisher::drop_what_has_no_room() {
  drop_traces("shutdown");
  drop_op_rows("shutdown");
  publish_totals();
}

void Publisher::begin_flush(Nanos now) {
  flushing_since_ = now;
  totals_due_ = wanted_ ? now : now + kTotalsPeriod;
  start_exporter();
}

bool Publisher::flush(Nanos now) {
  const bool has_all = publish(now);
  supervise(now, true);
  if (!has_all) {
    if (now - flushing_since_ < kLongestFlush) {
      return false;
    }
    drop_what_has_no_room();
  }
  // A program that is run by `exec` would inherit the process of an unfinished handover as its child.
  return given_up_ ||
         (channel_->control().exporter != Channel::Stage::Starting && !exporter_.is_handing_over());
}

bool Publisher::close(Nanos now, bool may_leave_early) {
  if (!has_anything()) {
    return true;
  }
  Channel::Control& control = channel()->control();
  if (control.stopping_since == 0) {
    control.stopping_since = now;
    start_exporter();
    ExporterProcess::resume(*channel_);
  }
  if (!control.closed && (publish(now) || now - control.stopping_since > kLongestHandOver)) {
    drop_what_has_no_room();
    control.closed = true;
  }
  supervise(now, true);
  const Channel::Stage stage = control.exporter;
  return given_up_ || stage == Channel::Stage::Done ||
         (may_leave_early && control.closed && stage == Channel::Stage::Attached);
}

}  // namespace otelprof
