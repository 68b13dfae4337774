#include "channel/channel.h"

#include <sys/mman.h>
#include <sys/shm.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <span>
#include <system_error>

namespace otelprof {
namespace {

// What has been read is given back to the kernel in pieces of this size, which is a whole number of pages.
constexpr size_t kReleaseBytes = size_t{64} << 10U;

struct Sizes {
  uint32_t header;
  uint32_t payload;
};

void* checked(void* memory) {
  if (memory == MAP_FAILED) {
    throw std::system_error(errno, std::generic_category(), "cannot map shared memory");
  }
  return memory;
}

}  // namespace

// The kernel fills it with zeros, and a page is resident only once it has been touched.
struct Channel::Layout {
  // A writer fills the copy that is not current, so one that is killed leaves a whole value behind.
  struct Value {
    std::atomic<uint64_t> version;
    std::array<size_t, 2> sizes;
  };

  std::span<char> copy_of(Slot slot, uint64_t version) {
    return slot == Slot::Totals ? std::span<char>(totals[version % 2])
                                : std::span<char>(others[slot == Slot::Job ? 0 : 1][version % 2]);
  }

  std::array<char, kQueueBytes> queue;
  // Counts of bytes, with `released <= read <= written`. The exporter zeroes only pages between `released`
  // and `read`. No reader needs them and the writer may not use them yet, so an exporter can be killed at
  // any point, and its successor can zero them again.
  std::atomic<uint64_t> written;
  std::atomic<uint64_t> read;
  std::atomic<uint64_t> released;
  Control control;
  std::array<Value, 3> slots;
  std::array<std::array<char, kTotalsBytes>, 2> totals;
  std::array<std::array<std::array<char, kSlotBytes>, 2>, 2> others;
};

bool Channel::can_share() {
  const int id = shmget(IPC_PRIVATE, sizeof(Layout), SHM_NORESERVE | 0600);
  return id >= 0 && shmctl(id, IPC_RMID, nullptr) == 0;
}

std::shared_ptr<Channel> Channel::create(bool is_shared) {
  const int id = is_shared ? shmget(IPC_PRIVATE, sizeof(Layout), SHM_NORESERVE | 0600) : -1;
  void* memory = id >= 0 ? shmat(id, nullptr, 0)
                         : mmap(nullptr, sizeof(Layout), PROT_READ | PROT_WRITE,
                                MAP_SHARED | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (id >= 0) {
    // Linux lets other processes attach to a segment that is marked for removal.
    shmctl(id, IPC_RMID, nullptr);
  }
  return std::shared_ptr<Channel>(new Channel(id, checked(memory), true));
}

std::shared_ptr<Channel> Channel::attach(int id) {
  return std::shared_ptr<Channel>(new Channel(id, checked(shmat(id, nullptr, 0)), false));
}

Channel::Channel(int id, void* memory, bool is_local)
    : id_(id), shared_(static_cast<Layout*>(memory)), is_local_(is_local), owner_(getpid()) {
  // A forked child would count as a peer, and keep the memory alive.
  madvise(memory, sizeof(Layout), MADV_DONTFORK);
}

Channel::~Channel() {
  if (getpid() == owner_) {
    munmap(shared_, sizeof(Layout));
  }
}

bool Channel::has_peer() const {
  shmid_ds status{};
  return shmctl(id_, IPC_STAT, &status) != 0 || status.shm_nattch > 1;
}

Channel::Control& Channel::control() { return shared_->control; }

void Channel::copy_in(uint64_t at, std::string_view bytes) {
  const size_t first = bytes.copy(&shared_->queue[at % kQueueBytes], kQueueBytes - (at % kQueueBytes));
  bytes.copy(shared_->queue.data(), kQueueBytes, first);
}

std::string Channel::copy_out(uint64_t at, size_t size) {
  std::string bytes(&shared_->queue[at % kQueueBytes], std::min(size, kQueueBytes - (at % kQueueBytes)));
  bytes.append(shared_->queue.data(), size - bytes.size());
  return bytes;
}

bool Channel::push(std::string_view header, std::string_view payload, size_t reserve) {
  const uint64_t start = shared_->written;
  const uint64_t end = start + sizeof(Sizes) + header.size() + payload.size();
  if (end + reserve > shared_->released + kQueueBytes) {
    return false;
  }
  const Sizes sizes{static_cast<uint32_t>(header.size()), static_cast<uint32_t>(payload.size())};
  copy_in(start, {reinterpret_cast<const char*>(&sizes), sizeof sizes});
  copy_in(start + sizeof sizes, header);
  copy_in(start + sizeof sizes + header.size(), payload);
  shared_->written = end;
  return true;
}

std::optional<Channel::Message> Channel::pop() {
  const uint64_t start = shared_->read;
  // Without this, the whole queue would come to count as the job's resident memory.
  for (uint64_t piece = shared_->released; piece + kReleaseBytes <= start; piece += kReleaseBytes) {
    madvise(&shared_->queue[piece % kQueueBytes], kReleaseBytes, MADV_REMOVE);
    shared_->released = piece + kReleaseBytes;
  }
  const uint64_t written = shared_->written;
  if (start == written) {
    return std::nullopt;
  }
  Sizes sizes{};
  std::memcpy(&sizes, copy_out(start, sizeof sizes).data(), sizeof sizes);
  const uint64_t end = start + sizeof sizes + sizes.header + sizes.payload;
  if (end > written || end == start + sizeof sizes) {
    // The sizes are damaged, so the next message cannot be found. The empty message reports the loss.
    shared_->read = written;
    return Message{};
  }
  // `read` moves before the copy, so that a message which kills this exporter never reaches the next.
  shared_->read = end;
  return Message{copy_out(start + sizeof sizes, sizes.header),
                 copy_out(start + sizeof sizes + sizes.header, sizes.payload)};
}

bool Channel::set(Slot slot, std::string_view value) {
  Layout::Value& stored = shared_->slots[index(slot)];
  const uint64_t next = stored.version + 1;
  const std::span<char> room = shared_->copy_of(slot, next);
  if (value.size() > room.size()) {
    return false;
  }
  stored.sizes[next % 2] = value.copy(room.data(), room.size());
  stored.version = next;
  return true;
}

std::string Channel::get(Slot slot) {
  Layout::Value& stored = shared_->slots[index(slot)];
  while (true) {
    const uint64_t version = stored.version;
    std::string value(shared_->copy_of(slot, version).data(), stored.sizes[version % 2]);
    // A read-modify-write, so that the copy above cannot be ordered after it.
    if (stored.version.fetch_add(0) == version) {
      return value;
    }
  }
}

}  // namespace otelprof
