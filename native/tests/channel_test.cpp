#include "channel/channel.h"

#include <doctest/doctest.h>
#include <sys/shm.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstring>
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

TEST_CASE("the writer gets pages back only once they have been zeroed") {
  const std::shared_ptr<Channel> channel = Channel::create();
  const std::string most(Channel::kQueueBytes * 3 / 4, 'x');
  REQUIRE(channel->push("first", most));
  REQUIRE(Channel::attach(channel->id())->pop());
  CHECK(!channel->push("second", most));
  // The successor finds no message, and must still release what the first reader has read.
  const std::shared_ptr<Channel> successor = Channel::attach(channel->id());
  CHECK(!successor->pop());
  REQUIRE(channel->push("second", most));
  CHECK((successor->pop().value_or(Channel::Message{}).payload == most));
}

TEST_CASE("a reader that is killed at any point leaves whole messages to its successor") {
  const std::shared_ptr<Channel> channel = Channel::create();
  const std::string payload(Channel::kQueueBytes / 8, 'x');
  int damaged = 0;
  for (int round = 0; round < 100; ++round) {
    while (channel->push("header", payload)) {
    }
    const pid_t reader = fork();
    REQUIRE_GE(reader, 0);
    if (reader == 0) {
      const std::shared_ptr<Channel> attached = Channel::attach(channel->id());
      while (attached->pop()) {
      }
      _exit(0);
    }
    // Each round kills the reader a little later. The check holds wherever the signal lands.
    std::this_thread::sleep_for(std::chrono::microseconds(50 * round));
    kill(reader, SIGKILL);
    waitpid(reader, nullptr, 0);
    channel->push("header", payload);
    while (const std::optional<Channel::Message> message = channel->pop()) {
      damaged += message->header == "header" && message->payload == payload ? 0 : 1;
    }
  }
  CHECK_EQ(damaged, 0);
}

TEST_CASE("damaged sizes cost what is queued, and later messages arrive") {
  for (const int damage : {0x00, 0xff}) {
    const std::shared_ptr<Channel> channel = Channel::create();
    channel->push("damaged", "payload");
    channel->push("behind it", "payload");
    // The segment begins with the queue, and a message with its two sizes.
    void* queue = shmat(channel->id(), nullptr, 0);
    std::memset(queue, damage, 2 * sizeof(uint32_t));
    shmdt(queue);
    CHECK_EQ(channel->pop().value_or(Channel::Message{"no message", ""}).header, "");
    CHECK(!channel->pop());
    channel->push("later", "payload");
    CHECK_EQ(channel->pop().value_or(Channel::Message{}).header, "later");
  }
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
