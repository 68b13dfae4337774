#pragma once

#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "sources/kineto/profile.h"

namespace otelprof::kineto {

// Reads a trace file piece by piece, and holds only what it has made of them. An event that cannot be
// read costs that event alone. Throws `Unreadable`.
class Reader {
 public:
  static constexpr size_t kMaxValueBytes = size_t{64} << 20U;

  // Valid UTF-8, cut anywhere.
  void feed(std::string_view piece);
  std::unique_ptr<Profile> finish();

 private:
  enum class State : uint8_t { Start, Header, Events, Lost, Done };

  void read(bool whole);
  // Each takes one unit from the scanner, and changes nothing if it throws.
  void read_unit(Scanner& scanner);
  void read_start(Scanner& scanner);
  void read_header(Scanner& scanner);
  void read_event(Scanner& scanner);
  size_t take_unit(std::string_view text, bool whole);
  void count_failed_scan(size_t bytes);
  size_t find_way_back(std::string_view text, bool whole);

  struct Fields;
  void add(const Fields& event);
  void end_range(const Fields& event, Nanos time);
  void note_header(std::string_view key, const Value& value);
  [[nodiscard]] std::string what_it_is() const;

  std::unique_ptr<Profile> profile_ = std::make_unique<Profile>();
  std::string unread_;
  size_t retry_at_ = 0;
  size_t fed_bytes_ = 0;
  size_t wasted_bytes_ = 0;
  State state_ = State::Start;
  State lost_in_ = State::Start;
  bool bare_array_ = false;
  bool has_events_ = false;
  std::string other_kind_;
  Nanos base_time_ = 0;
  // Ranges that are written as a begin and an end, by what pairs them.
  std::map<std::string, std::vector<Activity*>> open_;
};

}  // namespace otelprof::kineto
