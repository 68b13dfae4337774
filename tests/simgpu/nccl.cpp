// NCCL between processes of one host. A collective holds its stream until every rank's stream has reached it,
// and then for the time of a transfer. The host does not wait, and no data moves.
//
// Small tensors of integers are the exception. torch uses them to agree on shapes and objects, so the hosts
// meet and exchange them.
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <numeric>

#include "machine.h"

using namespace sim;

// NCCL's header needs <nv/target>, which NVIDIA's wheels lack.
enum ncclResult_t { ncclSuccess, ncclUnhandledCudaError };
enum ncclDataType_t : int { ncclUint8 = 1, ncclUint32 = 3, ncclUint64 = 5 };
enum ncclRedOp_t : int { ncclMax = 2, ncclMin = 3 };

struct ncclUniqueId {
  char internal[128];
};

namespace {

constexpr int kNoColor = -1;
constexpr int kMaxRanks = 16;
constexpr uint64_t kPlaces = 64;

// Where ranks say when they have reached each of a sequence of meetings.
struct Meetings {
  std::atomic<uint64_t> number[kPlaces][kMaxRanks];
  Nanos reached[kPlaces][kMaxRanks];
};

struct Shared {
  Meetings collectives;
  // By sender and receiver.
  Meetings pairs[kMaxRanks][kMaxRanks];
  std::atomic<uint64_t> arrivals;
  char data[kMaxRanks][kLargestRealCopy];
};

}  // namespace

struct ncclComm {
  std::string name;
  int rank;
  int size;
  void* memory;
  uint64_t barriers = 0;
  std::map<void*, uint64_t> meetings;
  std::atomic<bool> is_aborted = false;

  Shared& shared() { return *static_cast<Shared*>(memory); }

  void barrier() {
    ++shared().arrivals;
    for (++barriers; shared().arrivals < barriers * size && !is_aborted;) {
      usleep(100);
    }
  }

  // Calls `read` while every rank's bytes are in `data`.
  void exchange(const void* own, size_t bytes, const std::function<void()>& read) {
    memcpy(shared().data[rank], own, bytes);
    barrier();
    read();
    barrier();
  }
};

namespace {

using Meet = std::function<std::optional<Nanos>(Nanos)>;

thread_local int group_depth = 0;
thread_local std::map<cudaStream_t, std::pair<std::string, std::vector<Meet>>> grouped;

Meet meeting(ncclComm* comm, Meetings& meetings, std::vector<int> ranks) {
  const uint64_t number = ++comm->meetings[&meetings];
  return [=, &meetings](Nanos reached) -> std::optional<Nanos> {
    const uint64_t place = number % kPlaces;
    meetings.reached[place][comm->rank] = reached;
    meetings.number[place][comm->rank] = number;
    for (const int rank : ranks) {
      if (meetings.number[place][rank] < number) {
        return comm->is_aborted ? std::optional(now()) : std::nullopt;
      }
      reached = std::max(reached, meetings.reached[place][rank]);
    }
    return reached;
  };
}

ncclResult_t launch_group() {
  int error = 0;
  for (const auto& [stream, group] : std::exchange(grouped, {})) {
    const auto meet_all = [all = group.second](Nanos reached) {
      std::optional<Nanos> start = reached;
      for (const Meet& meet : all) {
        const std::optional<Nanos> each = meet(reached);
        start = start && each ? std::max(start, each) : std::nullopt;
      }
      return start;
    };
    const Work work{kKernel, "ncclDevKernel_" + group.first, m.transfer, meet_all};
    error |= call("a collective", [&] { return launch(stream_of(stream), std::vector{work}); });
  }
  return error == 0 ? ncclSuccess : ncclUnhandledCudaError;
}

ncclResult_t add(const char* name, cudaStream_t stream, Meet meet) {
  grouped[stream].first = name;
  grouped[stream].second.push_back(std::move(meet));
  return group_depth == 0 ? launch_group() : ncclSuccess;
}

ncclResult_t collective(const char* name, ncclComm* comm, cudaStream_t stream) {
  std::vector<int> ranks(comm->size);
  std::iota(ranks.begin(), ranks.end(), 0);
  return add(name, stream, meeting(comm, comm->shared().collectives, ranks));
}

// 0 unless the data is exchanged.
size_t real_bytes(size_t count, ncclDataType_t type) {
  const size_t size = type <= ncclUint8 ? 1 : type <= ncclUint32 ? 4 : type <= ncclUint64 ? 8 : 0;
  return count * size <= kLargestRealCopy ? count * size : 0;
}

template <class T>
void reduce(ncclComm* comm, void* result, size_t count, ncclRedOp_t how) {
  for (size_t at = 0; at < count; ++at) {
    T value = reinterpret_cast<T*>(comm->shared().data[0])[at];
    for (int rank = 1; rank < comm->size; ++rank) {
      const T other = reinterpret_cast<T*>(comm->shared().data[rank])[at];
      value = how == ncclMax   ? std::max(value, other)
              : how == ncclMin ? std::min(value, other)
                               : value + other;
    }
    static_cast<T*>(result)[at] = value;
  }
}

ncclComm* join(const std::string& name, int rank, int size) {
  const int file = shm_open(name.c_str(), O_CREAT | O_RDWR, 0600);
  if (size > kMaxRanks || ftruncate(file, sizeof(Shared)) != 0) {
    abort();
  }
  auto* comm = new ncclComm{name, rank, size,
                            mmap(nullptr, sizeof(Shared), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0)};
  close(file);
  comm->barrier();
  shm_unlink(name.c_str());
  // The others must learn how far this rank's streams have come, also while its host makes no call.
  static std::once_flag once;
  std::call_once(once, [] {
    std::thread([] {
      for (; m.gone == 0; usleep(500)) {
        const std::lock_guard lock(m.mutex);
        advance_all();
      }
    }).detach();
  });
  return comm;
}

}  // namespace

LOOSE(ncclGetUniqueId, ncclUniqueId* id) {
  *id = {};
  snprintf(id->internal, sizeof id->internal, "/simgpu-%d-%ld", getpid(), now());
  return 0;
}

LOOSE(ncclCommInitRank, ncclComm** comm, int size, ncclUniqueId id, int rank) {
  return give(comm, join(id.internal, rank, size));
}

LOOSE(ncclCommInitRankConfig, ncclComm** comm, int size, ncclUniqueId id, int rank) {
  return give(comm, join(id.internal, rank, size));
}

LOOSE(ncclCommSplit, ncclComm* parent, int color, int key, ncclComm** comm) {
  const std::array own{color, key};
  int rank = 0;
  int size = 0;
  parent->exchange(&own, sizeof own, [&] {
    for (int other = 0; other < parent->size; ++other) {
      const int* theirs = reinterpret_cast<int*>(parent->shared().data[other]);
      size += theirs[0] == color ? 1 : 0;
      rank += theirs[0] == color && std::pair(theirs[1], other) < std::pair(key, parent->rank) ? 1 : 0;
    }
  });
  const std::string name =
      parent->name + "-" + std::to_string(parent->barriers) + "-" + std::to_string(color);
  return give(comm, color != kNoColor ? join(name, rank, size) : nullptr);
}

LOOSE(ncclCommCount, ncclComm* comm, int* size) { return give(size, comm->size); }
LOOSE(ncclCommUserRank, ncclComm* comm, int* rank) { return give(rank, comm->rank); }
LOOSE(ncclCommGetAsyncError, ncclComm*, int* error) { return give(error, ncclSuccess); }
NOTHING(ncclCommFinalize)
NOTHING(ncclCommDestroy)
NOTHING(ncclCommRegister)
NOTHING(ncclCommDeregister)
NOTHING(ncclRedOpCreatePreMulSum)
NOTHING(ncclRedOpDestroy)

LOOSE(ncclCommAbort, ncclComm* comm) {
  comm->is_aborted = true;
  return 0;
}

LOOSE(ncclGroupStart) {
  ++group_depth;
  return 0;
}

LOOSE(ncclGroupEnd) { return --group_depth == 0 ? launch_group() : 0; }

LOOSE(ncclAllReduce, const void* own, void* result, size_t count, ncclDataType_t type, ncclRedOp_t how,
      ncclComm* comm, cudaStream_t stream) {
  if (const size_t bytes = real_bytes(count, type); bytes != 0) {
    auto* const of_size = bytes == count       ? reduce<uint8_t>
                          : bytes == 4 * count ? reduce<int32_t>
                                               : reduce<int64_t>;
    comm->exchange(own, bytes, [&] { of_size(comm, result, count, how); });
  }
  return collective("AllReduce", comm, stream);
}

LOOSE(ncclBroadcast, const void* own, void* result, size_t count, ncclDataType_t type, int root,
      ncclComm* comm, cudaStream_t stream) {
  if (const size_t bytes = real_bytes(count, type); bytes != 0) {
    comm->exchange(own, bytes, [&] { memcpy(result, comm->shared().data[root], bytes); });
  }
  return collective("Broadcast", comm, stream);
}

LOOSE(ncclBcast, void* data, size_t count, ncclDataType_t type, int root, ncclComm* comm,
      cudaStream_t stream) {
  return loose_ncclBroadcast(data, data, count, type, root, comm, stream);
}

LOOSE(ncclAllGather, const void* own, char* result, size_t count, ncclDataType_t type, ncclComm* comm,
      cudaStream_t stream) {
  if (const size_t bytes = real_bytes(count, type); bytes != 0) {
    comm->exchange(own, bytes, [&] {
      for (int rank = 0; rank < comm->size; ++rank) {
        memcpy(result + (rank * bytes), comm->shared().data[rank], bytes);
      }
    });
  }
  return collective("AllGather", comm, stream);
}

LOOSE(ncclReduceScatter, void*, void*, size_t, int, int, ncclComm* comm, cudaStream_t stream) {
  return collective("ReduceScatter", comm, stream);
}

LOOSE(ncclReduce, void*, void*, size_t, int, int, int, ncclComm* comm, cudaStream_t stream) {
  return collective("Reduce", comm, stream);
}

LOOSE(ncclAlltoAll, void*, void*, size_t, int, ncclComm* comm, cudaStream_t stream) {
  return collective("SendRecv", comm, stream);
}

LOOSE(ncclSend, void*, size_t, int, int peer, ncclComm* comm, cudaStream_t stream) {
  return add("SendRecv", stream, meeting(comm, comm->shared().pairs[comm->rank][peer], {peer}));
}

LOOSE(ncclRecv, void*, size_t, int, int peer, ncclComm* comm, cudaStream_t stream) {
  return add("SendRecv", stream, meeting(comm, comm->shared().pairs[peer][comm->rank], {peer}));
}
