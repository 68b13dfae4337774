// Hands a job's channel to an exporter process, and does so again if that dies or the job redirects its
// output. One thread at a time calls in.
#pragma once

#include <memory>
#include <vector>

#include "channel/channel.h"
#include "channel/handover.h"

namespace otelprof {

class ExporterProcess {
 public:
  static constexpr unsigned kMaxStarts = 6;

  explicit ExporterProcess(ExporterCommand command) : command_(std::move(command)) {}
  ~ExporterProcess();
  ExporterProcess(const ExporterProcess&) = delete;
  ExporterProcess& operator=(const ExporterProcess&) = delete;

  // Otherwise the exporter runs on a thread of the job.
  [[nodiscard]] bool is_wanted() const { return !command_.arguments.empty(); }
  // Never waits. False once the exporter has failed too often. If `urgent`, there is no pause before a start.
  bool keep_running(Channel& channel, Nanos now, bool urgent);
  [[nodiscard]] bool is_handing_over() const;
  // Continues it, in case a signal has stopped it.
  static void resume(Channel& channel);

 private:
  void hand_over(const Channel& channel);

  ExporterCommand command_;
  // The newest is last. An older one may still be the parent of the exporter.
  std::vector<std::unique_ptr<Handover>> handovers_;
  unsigned starts_ = 0;
  Nanos started_ = 0;
};

}  // namespace otelprof
