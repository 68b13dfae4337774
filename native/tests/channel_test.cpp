#include "channel/channel.h"

#include <thread>

#include "tests/check.h"

namespace otelprof::testing {
namespace {

TEST(messages_arrive_whole_and_in_order_as_the_queue_wraps) {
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

TEST(a_full_queue_refuses_and_keeps_its_reserve) {
  const std::shared_ptr<Channel> channel = Channel::create();
  const std::string quarter(Channel::kQueueBytes / 4, 'x');
  int pushed = 0;
  while (channel->push("", quarter, quarter.size())) {
    ++pushed;
  }
  CHECK_EQ(pushed, 2);
  CHECK(channel->push("", quarter));
}

TEST(a_slot_holds_its_latest_value_for_another_attachment) {
  const std::shared_ptr<Channel> channel = Channel::create();
  CHECK(!channel->has_peer());
  for (const char* value : {"the first", "second", "third"}) {
    channel->set(Channel::Slot::Totals, value);
  }
  CHECK(!channel->set(Channel::Slot::Totals, std::string(Channel::kSlotBytes + 1, 'x')));
  const std::shared_ptr<Channel> other = Channel::attach(channel->id());
  CHECK(channel->has_peer());
  CHECK_EQ(other->get(Channel::Slot::Totals), "third");
}

}  // namespace
}  // namespace otelprof::testing
