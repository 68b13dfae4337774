#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <utility>

#include "base/threads.h"
#include "probe/api.h"

namespace otelprof {

// Only torch's flight recorder knows which of NCCL's collectives a device has finished. Reading it asks the
// driver, which may hang with the job. So that is done only at a stall, and on a thread that nothing waits
// for.
class FlightRecorderReader {
 public:
  explicit FlightRecorderReader(const OtelprofProbe& probe) : probe_(probe) {}
  ~FlightRecorderReader() { std::ignore = thread_.release(); }
  FlightRecorderReader(const FlightRecorderReader&) = delete;
  FlightRecorderReader& operator=(const FlightRecorderReader&) = delete;

  // Does nothing while an earlier reading is under way. `prepare_thread` runs first, on the reading thread.
  void ask(std::function<void()> prepare_thread) {
    if (!thread_ && probe_.read_flight_recorder != nullptr) {
      thread_ = std::make_unique<Thread>(
          "otelprof-dump",
          [answer = answer_, read = probe_.read_flight_recorder, prepare = std::move(prepare_thread)] {
            prepare();
            std::string json;
            read([](void* text, const char* given) { *static_cast<std::string*>(text) = given; }, &json);
            const std::scoped_lock lock(answer->mutex);
            answer->json = json.size() <= kMaxBytes ? std::move(json) : "";
          });
    }
  }

  // Empty until there is an answer, and if that is of no use.
  std::string take() {
    std::unique_lock lock(answer_->mutex);
    const std::optional<std::string> json = std::exchange(answer_->json, std::nullopt);
    lock.unlock();
    if (json) {
      thread_.reset();
    }
    return json.value_or("");
  }

 private:
  static constexpr size_t kMaxBytes = size_t{2} << 20U;

  struct Answer {
    std::mutex mutex;
    std::optional<std::string> json;
  };

  const OtelprofProbe& probe_;
  std::shared_ptr<Answer> answer_ = std::make_shared<Answer>();
  std::unique_ptr<Thread> thread_;
};

}  // namespace otelprof
