// The exporter is the job's grandchild. The process between them shares the job's memory, so nothing is
// copied, and has no exit signal, so the job gets no SIGCHLD and its `wait` does not see it. It has its own
// table of descriptors, so the job's is never touched.
#include "channel/exporter_process.h"

#include <fcntl.h>
#include <poll.h>
#include <sched.h>
#include <spawn.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <system_error>

#include "base/threads.h"

namespace otelprof {
namespace {

// Importing Python from a cold network file system can take this long.
constexpr Nanos kLongestStart = 120 * kSecond;
constexpr long kCloseRangeCall = 436;

// A file that the job opened after closing the stream may have its number. Only such a file is closed on
// exec.
bool is_standard_stream(int descriptor) { return fcntl(descriptor, F_GETFD) == 0; }

void say(const std::string& message) {
  const std::string line = "otelprof: " + message + "\n";
  pollfd room{.fd = STDERR_FILENO, .events = POLLOUT};
  if (is_standard_stream(STDERR_FILENO) && poll(&room, 1, 0) == 1) {
    std::ignore = write(STDERR_FILENO, line.data(), line.size());
  }
}

void close_from(int first) {
  if (syscall(kCloseRangeCall, first, ~0U, 0) != 0) {
    for (long descriptor = std::min(sysconf(_SC_OPEN_MAX), 1024L * 1024); descriptor >= first; --descriptor) {
      close(static_cast<int>(descriptor));
    }
  }
}

// The first process of a container is given every orphan, and so is a subreaper.
bool adopts_orphans() {
  int subreaper = 0;
  return getpid() == 1 || (prctl(PR_GET_CHILD_SUBREAPER, &subreaper) == 0 && subreaper != 0);
}

std::vector<char*> pointers_to(std::vector<std::string>& texts) {
  std::vector<char*> pointers(texts.size() + 1);
  std::ranges::transform(texts, pointers.begin(), [](std::string& text) { return text.data(); });
  return pointers;
}

}  // namespace

struct ExporterProcess::Launch {
  Launch(ExporterCommand given, int channel) : command(std::move(given)) {
    command.arguments.push_back(std::to_string(channel));
    arguments = pointers_to(command.arguments);
    environment = pointers_to(command.environment);
  }

  // On a thread that does nothing else, because the process between borrows its thread-local storage.
  void run() {
    const pid_t between =
        clone(spawn, stack.data() + stack.size(), CLONE_VM | (stays ? 0 : CLONE_VFORK), this);
    if (between < 0) {
      error = errno;
    } else {
      waitpid(between, nullptr, __WCLONE);
    }
  }

  // In the process between. It must not allocate.
  static int spawn(void* self) {
    Launch& launch = *static_cast<Launch*>(self);
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    setsid();
    close_from(STDERR_FILENO + 1);
    for (const int stream : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) {
      const bool shared =
          stream == STDERR_FILENO || (stream == STDOUT_FILENO && launch.command.shares_stdout);
      if (!shared || !is_standard_stream(stream)) {
        close(stream);
        open("/dev/null", O_RDWR);
      }
    }
    // It inherits this thread's mask, so a signal that is sent to all the job's processes leaves it running.
    pid_t exporter = 0;
    launch.error = posix_spawn(&exporter, launch.arguments[0], nullptr, nullptr, launch.arguments.data(),
                               launch.environment.data());
    launch.pid = exporter;
    if (launch.stays && launch.error == 0) {
      close_from(0);
      syscall(SYS_wait4, exporter, nullptr, 0, nullptr);
    }
    return 0;
  }

  ExporterCommand command;
  std::vector<char*> arguments;
  std::vector<char*> environment;
  // Otherwise the exporter would become the job's child.
  const bool stays = adopts_orphans();
  std::atomic<pid_t> pid = 0;
  std::atomic<int> error = 0;
  alignas(64) std::array<char, size_t{64} << 10U> stack;
};

bool ExporterProcess::is_alive(Channel& channel, Nanos now) const {
  if (channel.control().exporter != Channel::Stage::Starting) {
    return channel.has_peer();
  }
  const pid_t pid = launch_->pid;
  return launch_->error == 0 && now - started_ < kLongestStart && (pid == 0 || kill(pid, 0) == 0);
}

bool ExporterProcess::keep_running(Channel& channel, Nanos now, bool urgent) {
  if (command_.arguments.empty() || (launch_ && is_alive(channel, now))) {
    return true;
  }
  // It is read after `is_alive`, since an exporter says that it is done and then exits.
  if (channel.control().exporter == Channel::Stage::Done) {
    return true;
  }
  if (starts_ == kMaxStarts) {
    const int error = launch_->error;
    say("the exporter process " +
        (error != 0 ? "cannot be started (" + std::generic_category().message(error) + ")" : "keeps dying") +
        ", so nothing more is exported. The job runs on");
    return false;
  }
  // Each pause is twice the last, so that a shortage of memory or processes has time to pass.
  if (!urgent && starts_ != 0 && now - started_ < kSecond * (1U << (starts_ - 1))) {
    return true;
  }
  ++starts_;
  started_ = now;
  channel.control().exporter = Channel::Stage::Starting;
  launch_ = std::make_shared<Launch>(command_, channel.id());
  try {
    start_thread("otelprof-launch", [launch = launch_] { launch->run(); }).detach();
  } catch (const std::system_error& error) {
    launch_->error = error.code().value();
  }
  return true;
}

void ExporterProcess::resume() const {
  if (const pid_t pid = launch_ ? launch_->pid.load() : 0; pid > 0) {
    kill(pid, SIGCONT);
  }
}

}  // namespace otelprof
