// Memory, which is mapped lazily and has a capacity, and copies.
#include <sys/mman.h>

#include "machine.h"

using namespace sim;

namespace {

void* reserve(size_t bytes) {
  return mmap(nullptr, bytes + 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
}

int charge(int on, size_t bytes) {
  if (bytes > m.capacity - m.contexts[on].used) {
    return cudaErrorMemoryAllocation;
  }
  m.contexts[on].used += bytes;
  return 0;
}

int allocate(void** address, size_t bytes, int on) {
  bound();
  TRY(on >= 0 ? charge(on, bytes) : 0);
  m.blocks[static_cast<char*>(*address = reserve(bytes))] = {bytes, on};
  return 0;
}

int release(void* address) {
  if (const auto block = m.blocks.extract(static_cast<char*>(address))) {
    if (block.mapped().device >= 0) {
      m.contexts[block.mapped().device].used -= block.mapped().bytes;
    }
    munmap(address, block.mapped().bytes + 1);
  }
  return 0;
}

const Block* block_of(const void* address) {
  auto after = m.blocks.upper_bound(static_cast<const char*>(address));
  return after != m.blocks.begin() && address < (--after)->first + after->second.bytes ? &after->second
                                                                                       : nullptr;
}

// At 10 GB/s over the bus, and at 1 TB/s within a device. A copy to pageable memory returns once it is done.
int copy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind, cudaStream_t stream) {
  if (bytes <= kLargestRealCopy) {
    memmove(to, from, bytes);
  }
  const auto time = static_cast<Nanos>(2'000 + (bytes / (kind == cudaMemcpyDeviceToDevice ? 1000 : 10)));
  TRY(launch(stream, {kCopy, "copy", time}));
  return kind == cudaMemcpyDeviceToHost && block_of(to) == nullptr ? synchronize(stream_of(stream)) : 0;
}

}  // namespace

extern "C" {

// As another process on the device would.
int simgpu_take_memory(int on, size_t bytes) {
  return runtime([&] { return charge(on, bytes); });
}

cudaError_t cudaMalloc(void** address, size_t bytes) {
  return runtime([&] { return unsafe() ?: allocate(address, bytes, device()); });
}

cudaError_t cudaHostAlloc(void** address, size_t bytes, unsigned) {
  return runtime([&] { return unsafe() ?: allocate(address, bytes, -1); });
}

cudaError_t cudaFree(void* address) {
  return runtime([&] {
    TRY(unsafe());
    for (CUstream_st* stream : m.streams) {
      TRY(stream->device == device() && stream->capture == nullptr ? synchronize(*stream) : 0);
    }
    return release(address);
  });
}

cudaError_t cudaFreeHost(void* address) { return cudaFree(address); }

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  return runtime([&] { return give(total, m.capacity) + give(free, m.capacity - bound().used); });
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* address) {
  return runtime([&] {
    *attributes = {};
    if (const Block* block = block_of(address)) {
      attributes->type = block->device < 0 ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
      attributes->device = std::max(block->device, 0);
      attributes->devicePointer = const_cast<void*>(address);
    }
    return 0;
  });
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  return runtime([&] { return copy(to, from, bytes, kind, stream); });
}

cudaError_t cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t bytes, cudaStream_t stream) {
  return runtime([&] { return copy(to, from, bytes, cudaMemcpyDeviceToDevice, stream); });
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
  return runtime(
      [&] { return unsafe() ?: copy(to, from, bytes, kind, nullptr) ?: synchronize(stream_of(nullptr)); });
}

cudaError_t cudaMemsetAsync(void* address, int value, size_t bytes, cudaStream_t stream) {
  return runtime([&] {
    memset(address, value, bytes <= kLargestRealCopy ? bytes : 0);
    return launch(stream, {kSet, "set", m.kernel});
  });
}

NOTHING(cudaHostRegister)
NOTHING(cudaHostUnregister)

// The cudaMallocAsync backend. Its pool keeps nothing back.
cudaError_t cudaMallocAsync(void** address, size_t bytes, cudaStream_t) {
  return runtime([&] { return allocate(address, bytes, device()); });
}

cudaError_t cudaFreeAsync(void* address, cudaStream_t) {
  return runtime([&] { return release(address); });
}

LOOSE(cudaDeviceGetDefaultMemPool, CUctx_st** pool, int on) { return give(pool, &m.contexts[on]); }
LOOSE(cudaMemPoolGetAttribute, CUctx_st* pool, int, uint64_t* value) { return give(value, pool->used); }
LOOSE(cudaDeviceGetGraphMemAttribute, int, int, uint64_t* value) { return give(value, 0); }
NOTHING(cudaMemPoolSetAttribute)
NOTHING(cudaMemPoolTrimTo)

// Expandable segments.
LOOSE(cuMemAddressReserve, void** address, size_t bytes) { return give(address, reserve(bytes)); }

LOOSE(cuMemCreate, Block** block, size_t bytes, const CUmemAllocationProp* where) {
  return driver(
      [&] { return charge(where->location.id, bytes) ?: give(block, new Block{bytes, where->location.id}); });
}

LOOSE(cuMemRelease, Block* block) {
  return driver([&] {
    m.contexts[block->device].used -= block->bytes;
    delete block;
    return 0;
  });
}

NOTHING(cuMemMap)
NOTHING(cuMemUnmap)
NOTHING(cuMemSetAccess)
NOTHING(cuMemAddressFree)
}
