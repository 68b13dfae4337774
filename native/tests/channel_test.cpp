#include "channel/channel.h"

#include <doctest/doctest.h>

#include <thread>

namespace otelprof::testing {
namespace {

TEST_CASE("messages arrive whole and in order as the queue wraps") {
  constexpr int kMessages = 300;
  const auto payload = [](int number) { return std::string(100'003 + number, static_cast<char>(number)); };
  const std::shared_ptr<Channel> channel = Channel::create();
  const std::jthread writer([&] {
    for (int number = 0; number < kMessages; ++number) {
      while (!channel->push(std::to_string(number), payload(number))) {
        std::this_thread::yield();
      }
    }
  });
  int whole = 0;
  for (int number = 0; number < kMessages;) {
    if (const std::optional<Channel::Message> message = channel->pop()) {
      whole += message->header == std::to_string(number) && message->payload == payload(number) ? 1 : 0;
      ++number;
    }
  }
  CHECK_EQ(whole, kMessages);
}

TEST_CASE("a full queue refuses and keeps its reserve") {
  const std::shared_ptr<Channel> channel = Channel::create();
  const std::string quarter(Channel::kQueueBytes / 4, 'x');
  int pushed = 0;
  while (channel->push("", quarter, quarter.size())) {
    ++pushed;
  }
  CHECK_EQ(pushed, 2);
  CHECK(channel->push("", quarter));
}

TEST_CASE("a slot holds its latest value for another attachment") {
  const std::shared_ptr<Channel> channel = Channel::create();
  CHECK(!channel->has_peer());
  for (const char* value : {"the first", "second", "third"}) {
    channel->set(Channel::Slot::Totals, value);
  }
  CHECK(!channel->set(Channel::Slot::Totals, std::string(Channel::kTotalsBytes + 1, 'x')));
  const std::shared_ptr<Channel> other = Channel::attach(channel->id());
  CHECK(channel->has_peer());
  CHECK_EQ(other->get(Channel::Slot::Totals), "third");
}

}  // namespace
}  // namespace otelprof::testing
