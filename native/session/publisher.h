// Moves a converter's results into the channel, and sees that an exporter is there to read them. It never
// waits for the exporter. One thread at a time calls in.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "channel/exporter_process.h"
#include "session/messages.h"

namespace otelprof {

class Publisher {
 public:
  Publisher(Converter& converter, ExporterCommand command, std::function<Snapshot()> snapshot)
      : converter_(converter), exporter_(std::move(command)), snapshot_(std::move(snapshot)) {}

  // It is made on first use, so that a process which only imports torch has none.
  const std::shared_ptr<Channel>& channel();
  // JSON that says which process this is.
  void describe(std::string job);
  void start_exporter();

  // False while traces or op rows are waiting for room.
  bool publish(Nanos now);
  // For each try at stopping. True once the exporter has finished, or there is none to wait for. If
  // `may_leave_early`, it is enough that the exporter has the channel and has not begun to serve it.
  bool close(Nanos now, bool may_leave_early);
  // In a process that is about to end without a stop: `begin_flush` once, and then `flush` for each try. True
  // once an exporter can read all there is.
  void begin_flush(Nanos now);
  bool flush(Nanos now);
  // An exporter has been asked for.
  [[nodiscard]] bool is_exporting() const { return wanted_; }
  [[nodiscard]] bool has_anything() const;
  [[nodiscard]] bool exports_in_a_process() const { return exporter_.is_wanted(); }

 private:
  bool push_traces();
  bool push_op_rows();
  void publish_totals();
  void push_rows();
  void supervise(Nanos now, bool urgent);
  void drop_traces(std::string_view reason);
  void drop_op_rows(std::string_view reason);
  void drop_what_has_no_room();

  Converter& converter_;
  ExporterProcess exporter_;
  std::function<Snapshot()> snapshot_;
  std::shared_ptr<Channel> channel_;
  std::string job_;
  bool wanted_ = false;
  bool given_up_ = false;
  Nanos totals_due_ = 0;
  Nanos flushing_since_ = 0;
  // How many step names keep their tables of ops, kernels and functions. It falls until the totals fit.
  size_t detailed_names_ = SIZE_MAX;
  std::optional<OpRows> op_rows_;
  size_t next_piece_ = 0;
  std::optional<Trace> trace_;
  size_t next_chunk_ = 0;
};

}  // namespace otelprof
