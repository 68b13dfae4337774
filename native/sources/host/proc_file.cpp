// These are bare system calls, because sanitizers and preloaded libraries that track descriptors assume one
// table for the whole process.
#include "sources/host/proc_file.h"

#include <fcntl.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <charconv>

namespace otelprof {
namespace {

// Older headers lack these. They are the same on every architecture.
constexpr long kCloseRange = 436;
constexpr unsigned kCloseRangeUnshare = 2;

}  // namespace

bool take_own_descriptors() {
  if (syscall(kCloseRange, 0U, ~0U, kCloseRangeUnshare) == 0) {
    return true;
  }
  // Before Linux 5.9 the thread gets copies of the job's descriptors, which would hold its pipes open.
  const auto table_size = [] {
    ProcFile status("/proc/thread-self/status", false);
    const std::string_view text = status.read();
    const size_t at = text.find("FDSize:\t");
    return at != std::string_view::npos ? number_at(text.substr(at + 8), 0) : sysconf(_SC_OPEN_MAX);
  };
  if (unshare(CLONE_FILES) != 0) {
    return false;
  }
  for (int64_t descriptor = table_size(); descriptor-- > 0;) {
    syscall(SYS_close, descriptor);
  }
  return true;
}

ProcFile::ProcFile(std::string_view path, bool stays_open) : stays_open_(stays_open) {
  path.copy(path_.data(), path_.size() - 1);
  descriptor_ = stays_open ? open() : -1;
}

ProcFile::~ProcFile() { syscall(SYS_close, descriptor_); }

long ProcFile::open() const { return syscall(SYS_openat, AT_FDCWD, path_.data(), O_RDONLY | O_CLOEXEC); }

std::string_view ProcFile::read() {
  const long descriptor = stays_open_ ? descriptor_ : open();
  const long size = syscall(SYS_pread64, descriptor, text_.data(), text_.size(), 0L);
  if (!stays_open_) {
    syscall(SYS_close, descriptor);
  }
  return {text_.data(), static_cast<size_t>(std::max(size, 0L))};
}

int64_t number_at(std::string_view text, size_t place) {
  for (; place > 0; --place) {
    const size_t space = text.find(' ');
    text.remove_prefix(space != std::string_view::npos ? space + 1 : text.size());
  }
  const bool is_hex = text.starts_with("0x");
  int64_t number = 0;
  std::from_chars(text.data() + (is_hex ? 2 : 0), text.data() + text.size(), number, is_hex ? 16 : 10);
  return number;
}

}  // namespace otelprof
