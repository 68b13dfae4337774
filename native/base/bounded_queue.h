// A queue that is bounded by the weight of its items.
#pragma once

#include <deque>
#include <optional>
#include <utility>
#include <vector>

namespace otelprof {

template <class T>
class BoundedQueue {
 public:
  explicit BoundedQueue(size_t capacity) : capacity_(capacity) {}

  // Returns the items that were evicted to make room. The oldest go first, since users want the newest.
  // An item that is heavier than the whole capacity stays, alone.
  std::vector<T> push(T item, size_t weight) {
    std::vector<T> evicted;
    while (!items_.empty() && weight_ + weight > capacity_) {
      evicted.push_back(take_oldest());
    }
    items_.emplace_back(std::move(item), weight);
    weight_ += weight;
    return evicted;
  }

  std::optional<T> pop() { return empty() ? std::nullopt : std::optional<T>(take_oldest()); }
  [[nodiscard]] bool empty() const { return items_.empty(); }

 private:
  T take_oldest() {
    auto [item, weight] = std::move(items_.front());
    items_.pop_front();
    weight_ -= weight;
    return std::move(item);
  }

  size_t capacity_;
  std::deque<std::pair<T, size_t>> items_;
  size_t weight_ = 0;
};

}  // namespace otelprof
