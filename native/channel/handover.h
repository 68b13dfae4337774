// Gives an exporter the id of a channel, and the job's stdout and stderr, through an abstract Unix socket. If
// none listens there, it starts one. So a process and its children share an exporter.
//
// A short-lived process does this. It shares the job's memory, so nothing is copied, and has no exit signal,
// so the job gets no SIGCHLD and its `wait` does not see it. It has its own table of descriptors, so the
// job's is never touched. The exporter is its child, and is soon an orphan.
#pragma once

#include <sys/types.h>

#include <array>
#include <atomic>
#include <optional>
#include <string>
#include <vector>

#include "base/threads.h"

namespace otelprof {

struct ExporterCommand {
  // Empty if the exporter runs on a thread of the job.
  std::vector<std::string> arguments;
  std::vector<std::string> environment;
  // Without its leading zero byte.
  std::string address;
  // For an exporter that prints spans. It always shares stderr.
  bool shares_stdout = false;
};

// A file that the job opened after closing the stream may have its number.
bool is_standard_stream(int descriptor);

class Handover {
 public:
  // Begins at once, and never waits.
  Handover(ExporterCommand command, int channel);
  Handover(const Handover&) = delete;
  Handover& operator=(const Handover&) = delete;

  // Empty while it is under way, and 0 once the exporter has the channel. ECONNRESET if that died first.
  [[nodiscard]] std::optional<int> error() const;
  // Only then may this object be destroyed.
  [[nodiscard]] bool has_ended() const { return has_ended_; }
  // The short-lived process has been reaped, or stays only as the parent of the exporter.
  [[nodiscard]] bool is_over() const { return has_ended_ || (adopts_orphans_ && error_ == 0); }
  // The job has redirected its output since.
  [[nodiscard]] bool has_other_streams() const { return streams_ != current_streams(); }

 private:
  static constexpr int kUnderWay = -1;
  // The device and inode of stdout and stderr, or zeros.
  using Streams = std::array<std::pair<dev_t, ino_t>, 2>;

  [[nodiscard]] Streams current_streams() const;
  [[nodiscard]] bool shares(int stream) const;
  void run();
  // These run in the short-lived process, and must not allocate.
  int work();
  int try_once(pid_t& exporter);
  [[nodiscard]] int send_channel(int connection) const;
  void stay_with(pid_t exporter) const;

  ExporterCommand command_;
  std::vector<char*> arguments_;
  std::vector<char*> environment_;
  std::string message_;
  Streams streams_;
  pid_t job_;
  // The job is given every orphan, so the exporter would become its child.
  bool adopts_orphans_;
  std::atomic<int> error_ = kUnderWay;
  std::atomic<bool> has_ended_ = false;
  alignas(64) std::array<char, size_t{64} << 10U> stack_;
  std::optional<Thread> thread_;
};

}  // namespace otelprof
