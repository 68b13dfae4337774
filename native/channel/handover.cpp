#include "channel/handover.h"

#include <fcntl.h>
#include <sched.h>
#include <spawn.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstring>
#include <system_error>

namespace otelprof {
namespace {

constexpr long kCloseRangeCall = 436;
// The first descriptor after the standard streams. The exporter listens on it.
constexpr int kListener = 3;
// Another process may be about to listen, or an exporter about to end.
constexpr int kMaxTries = 1000;
constexpr timespec kPause{.tv_nsec = 2'000'000};
// Enough for a job to signal each of its descendants, and less than the few seconds that it then waits.
constexpr timespec kLinger{.tv_sec = 1};

void close_from(int first) {
  if (syscall(kCloseRangeCall, first, ~0U, 0) != 0) {
    for (long descriptor = std::min(sysconf(_SC_OPEN_MAX), 1024L * 1024); descriptor >= first; --descriptor) {
      close(static_cast<int>(descriptor));
    }
  }
}

// The first process of a container does, and so does a subreaper.
bool adopts_orphans() {
  int subreaper = 0;
  return getpid() == 1 || (prctl(PR_GET_CHILD_SUBREAPER, &subreaper) == 0 && subreaper != 0);
}

std::vector<char*> pointers_to(std::vector<std::string>& texts) {
  std::vector<char*> pointers(texts.size() + 1);
  std::ranges::transform(texts, pointers.begin(), [](std::string& text) { return text.data(); });
  return pointers;
}

// An abstract address has no owner or mode, so anyone could be listening there.
bool is_own_users(int connection) {
  ucred peer{};
  socklen_t size = sizeof peer;
  return getsockopt(connection, SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 && peer.uid == geteuid();
}

}  // namespace

// Python's files are closed on exec, and the standard streams are not.
bool is_standard_stream(int descriptor) { return fcntl(descriptor, F_GETFD) == 0; }

Handover::Handover(ExporterCommand command, int channel)
    : command_(std::move(command)),
      arguments_(pointers_to(command_.arguments)),
      environment_(pointers_to(command_.environment)),
      message_(std::to_string(channel)),
      streams_(current_streams()),
      job_(getpid()),
      adopts_orphans_(adopts_orphans()) {
  try {
    thread_.emplace("otelprof-launch", [this] { run(); });
  } catch (const std::system_error& error) {
    error_ = error.code().value();
    has_ended_ = true;
  }
}

std::optional<int> Handover::error() const {
  const int error = error_;
  return error != kUnderWay ? std::optional(error) : std::nullopt;
}

bool Handover::shares(int stream) const {
  return (stream == STDERR_FILENO || (stream == STDOUT_FILENO && command_.shares_stdout)) &&
         is_standard_stream(stream);
}

Handover::Streams Handover::current_streams() const {
  const auto identity_of = [this](int stream) {
    struct stat status{};
    return shares(stream) && fstat(stream, &status) == 0 ? std::pair(status.st_dev, status.st_ino)
                                                         : Streams::value_type();
  };
  return {identity_of(STDOUT_FILENO), identity_of(STDERR_FILENO)};
}

// On a thread that does nothing else, because the short-lived process borrows its thread-local storage.
void Handover::run() {
  const pid_t process = clone([](void* self) { return static_cast<Handover*>(self)->work(); },
                              stack_.data() + stack_.size(), CLONE_VM, this);
  const int error = process < 0 ? errno : ECONNRESET;
  if (process > 0) {
    syscall(SYS_wait4, process, nullptr, __WCLONE, nullptr);
  }
  int under_way = kUnderWay;
  error_.compare_exchange_strong(under_way, error);
  has_ended_ = true;
}

int Handover::work() {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (getppid() != job_) {
    return 0;
  }
  setsid();
  close_from(kListener);
  for (const int stream : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) {
    if (!shares(stream)) {
      close(stream);
      open("/dev/null", O_RDWR);
    }
  }
  pid_t exporter = 0;
  int error = try_once(exporter);
  for (int tries = 1;
       tries < kMaxTries && exporter == 0 && (error == ECONNREFUSED || error == ECONNRESET || error == EPIPE);
       ++tries) {
    close_from(kListener);
    nanosleep(&kPause, nullptr);
    error = try_once(exporter);
  }
  close_from(0);
  error_ = error;
  if (adopts_orphans_ && exporter != 0) {
    stay_with(exporter);
  }
  return 0;
}

int Handover::try_once(pid_t& exporter) {
  sockaddr_un name{.sun_family = AF_UNIX};
  const size_t length = command_.address.copy(&name.sun_path[1], sizeof name.sun_path - 1);
  const auto size = static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + 1 + length);
  const auto* address = reinterpret_cast<const sockaddr*>(&name);

  // Only one process can bind the address, and that one starts the exporter.
  if (socket(AF_UNIX, SOCK_STREAM, 0) != kListener) {
    return errno;
  }
  const bool is_first = bind(kListener, address, size) == 0 && listen(kListener, SOMAXCONN) == 0;
  const int connection = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
  if (connection < 0 || connect(connection, address, size) != 0) {
    return errno;
  }
  if (const int error = is_own_users(connection) ? send_channel(connection) : EADDRINUSE; error != 0) {
    return error;
  }
  // It inherits this thread's mask, so a signal that is sent to all the job's processes leaves it running.
  if (const int error = is_first ? posix_spawn(&exporter, arguments_[0], nullptr, nullptr, arguments_.data(),
                                               environment_.data())
                                 : 0;
      error != 0) {
    return error;
  }
  close(kListener);
  char answer = 0;
  return read(connection, &answer, 1) == 1 ? 0 : ECONNRESET;
}

int Handover::send_channel(int connection) const {
  constexpr std::array kStreams{STDOUT_FILENO, STDERR_FILENO};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof kStreams)> control{};
  iovec text{const_cast<char*>(message_.data()), message_.size()};
  msghdr message{
      .msg_iov = &text, .msg_iovlen = 1, .msg_control = control.data(), .msg_controllen = control.size()};
  cmsghdr* header = CMSG_FIRSTHDR(&message);
  *header = {.cmsg_len = CMSG_LEN(sizeof kStreams), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
  std::memcpy(CMSG_DATA(header), kStreams.data(), sizeof kStreams);
  return sendmsg(connection, &message, MSG_NOSIGNAL) < 0 ? errno : 0;
}

// A job that ends its descendants may wait for them, so its own SIGTERM is obeyed.
void Handover::stay_with(pid_t exporter) const {
  sigset_t awaited;
  sigemptyset(&awaited);
  sigaddset(&awaited, SIGTERM);
  sigaddset(&awaited, SIGCHLD);
  // This process has its own copy of the job's handlers, and the job may ignore SIGCHLD.
  std::ignore = signal(SIGCHLD, SIG_DFL);
  siginfo_t ended{};
  while (syscall(SYS_waitid, P_PID, exporter, &ended, WEXITED | WNOHANG | WNOWAIT, nullptr) == 0 &&
         ended.si_pid == 0) {
    siginfo_t sent{};
    if (sigwaitinfo(&awaited, &sent) == SIGTERM && sent.si_pid == job_) {
      kill(exporter, SIGKILL);
    }
  }
  // A job that has listed both processes signals them in turn, and gets an error for one that is gone.
  nanosleep(&kLinger, nullptr);
  syscall(SYS_wait4, exporter, nullptr, 0, nullptr);
}

}  // namespace otelprof
