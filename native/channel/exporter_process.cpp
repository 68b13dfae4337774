#include "channel/exporter_process.h"

#include <poll.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <system_error>

namespace otelprof {
namespace {

void say(const std::string& message) {
  const std::string line = "otelprof: " + message + "\n";
  pollfd room{.fd = STDERR_FILENO, .events = POLLOUT};
  if (is_standard_stream(STDERR_FILENO) && poll(&room, 1, 0) == 1) {
    std::ignore = write(STDERR_FILENO, line.data(), line.size());
  }
}

}  // namespace

ExporterProcess::~ExporterProcess() {
  for (std::unique_ptr<Handover>& handover : handovers_) {
    if (!handover->has_ended()) {
      // Its process runs on its memory.
      std::ignore = handover.release();
    }
  }
}

void ExporterProcess::hand_over(const Channel& channel) {
  std::erase_if(handovers_, [](const auto& each) { return each->has_ended(); });
  handovers_.reserve(handovers_.size() + 1);
  handovers_.push_back(std::make_unique<Handover>(command_, channel.id()));
}

bool ExporterProcess::keep_running(Channel& channel, Nanos now, bool urgent) {
  // However long an exporter takes to start, the handover lasts until it has answered or died.
  if (!is_wanted() || (!handovers_.empty() && !handovers_.back()->error())) {
    return true;
  }
  const bool is_served = !handovers_.empty() && channel.has_peer();
  // It is read after `has_peer`, since an exporter says that it is done and then lets go.
  if (channel.control().exporter == Channel::Stage::Done) {
    return true;
  }
  if (is_served) {
    if (!urgent && handovers_.back()->has_other_streams()) {
      hand_over(channel);
    }
    return true;
  }
  if (starts_ == kMaxStarts) {
    const int error = handovers_.back()->error().value_or(0);
    say("the exporter process " +
        (error != 0 && error != ECONNRESET
             ? "cannot be started (" + std::generic_category().message(error) + ")"
             : "keeps dying") +
        ", so nothing more is exported. The job runs on");
    return false;
  }
  // Each pause is twice the last, so that a shortage of memory or processes has time to pass.
  if (!urgent && starts_ != 0 && now - started_ < kSecond * (1U << (starts_ - 1))) {
    return true;
  }
  channel.control().exporter = Channel::Stage::Starting;
  hand_over(channel);
  ++starts_;
  started_ = now;
  return true;
}

bool ExporterProcess::is_handing_over() const { return !std::ranges::all_of(handovers_, &Handover::is_over); }

void ExporterProcess::resume(Channel& channel) {
  if (const pid_t pid = channel.control().exporter_pid; pid > 0 && channel.has_peer()) {
    kill(pid, SIGCONT);
  }
}

}  // namespace otelprof
