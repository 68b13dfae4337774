// Starts a job's exporter process, and starts it again if it dies. One thread at a time calls in.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "channel/channel.h"

namespace otelprof {

struct ExporterCommand {
  // The channel's id is added. Empty if the exporter runs on a thread of the job.
  std::vector<std::string> arguments;
  std::vector<std::string> environment;
  // For an exporter that prints spans. It always shares stderr.
  bool shares_stdout = false;
};

class ExporterProcess {
 public:
  static constexpr unsigned kMaxStarts = 6;

  explicit ExporterProcess(ExporterCommand command) : command_(std::move(command)) {}

  // Never waits. False once the exporter has failed too often. If `urgent`, there is no pause before a start.
  bool keep_running(Channel& channel, Nanos now, bool urgent);
  // Continues it, in case a signal has stopped it.
  void resume() const;

 private:
  struct Launch;

  [[nodiscard]] bool is_alive(Channel& channel, Nanos now) const;

  ExporterCommand command_;
  std::shared_ptr<Launch> launch_;
  unsigned starts_ = 0;
  Nanos started_ = 0;
};

}  // namespace otelprof
