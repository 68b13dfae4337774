#include "record/ring.h"

#include <utility>

namespace otelprof {

// Left unconstructed: a block's pages become resident only when it is first taken.
BlockPool::BlockPool() : blocks_(std::allocator<Block>().allocate(kBlocks)) {}

BlockPool::~BlockPool() { std::allocator<Block>().deallocate(blocks_, kBlocks); }

Block* BlockPool::take(bool essential) {
  const size_t slot = free_.take(essential ? kBlocks : kBlocks - kReserved);
  return slot == FreeSet<kBlocks>::kNone ? nullptr : new (&blocks_[slot]) Block;
}

bool Ring::open(BlockPool& pool) {
  pool_ = &pool;
  reading_ = writing_ = pool.take(false);
  used_ = missing_ = read_ = readable_ = 0;
  return writing_ != nullptr;
}

bool Ring::grow(bool essential, Ticks ticks) {
  Block* block = pool_->take(essential);
  if (block == nullptr) {
    ++missing_;
    // Smaller records must not slip in ahead of the gap's marker.
    used_ = Block::kBytes;
    return false;
  }
  std::exchange(writing_, block)->next.store(block, std::memory_order_release);
  used_ = 0;
  if (missing_ != 0) {
    append(Gap{std::exchange(missing_, 0)}, {}, record_size<Gap>({}), ticks);
  }
  return true;
}

bool Ring::refill() {
  while (true) {
    // `next` first: once it is set, `written` is final.
    Block* next = reading_->next.load(std::memory_order_acquire);
    readable_ = reading_->written.load(std::memory_order_acquire);
    if (read_ < readable_ || next == nullptr) {
      return read_ < readable_;
    }
    pool_->give_back(std::exchange(reading_, next));
    read_ = 0;
  }
}

void Ring::close() { pool_->give_back(std::exchange(reading_, nullptr)); }

}  // namespace otelprof
