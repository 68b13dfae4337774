#include "sources/kineto/reader.h"

#include <algorithm>
#include <array>
#include <functional>
#include <unordered_map>
#include <utility>

#include "sources/kineto/false_times.h"
#include "sources/kineto/members.h"

namespace otelprof::kineto {
namespace {

using namespace std::string_view_literals;

constexpr size_t kLookAhead = 256;
// A failed scan throws, which takes about as long as scanning this many bytes.
constexpr size_t kBytesPerFailure = 512;
constexpr size_t kMaxWastePerByte = 16;
constexpr size_t kWasteAllowance = size_t{16} << 20U;
// The year 2096. Sums of times then cannot overflow.
constexpr Nanos kLatest = 4'000'000'000 * kSecond;

// Old files name their lanes, as in `stream 7`.
int64_t lane_of(const Value& buffer) {
  const Value digits{.text = buffer.text.substr(buffer.text.find_last_not_of("-0123456789") + 1)};
  const auto named = static_cast<int64_t>(std::hash<std::string_view>()(buffer.text) >> 33U);
  return buffer.integer().value_or(digits.integer().value_or(named));
}

// An event's brace follows a comma. That of its `args` follows a colon.
bool starts_event(std::string_view text) {
  try {
    Scanner scanner(text.substr(1, kLookAhead), false, true);
    if (text.front() != ',' || scanner.peek() != '{') {
      return false;
    }
    scanner.skip();
    return is_event_key(scanner.key());
  } catch (const std::exception&) {
    return false;
  }
}

bool starts_header(std::string_view text) {
  constexpr std::array kKeys{R"("traceEvents")"sv, R"("baseTimeNanoseconds")"sv, R"("distributedInfo")"sv};
  return std::ranges::any_of(kKeys, [&](std::string_view key) { return text.starts_with(key); });
}

// Each process numbers its own launches and steps, and nothing says whose a kernel is.
void refuse_merged(const Profile& profile) {
  // By correlation id, or 0 for the marks of steps.
  std::unordered_map<int64_t, int64_t> processes;
  for (const Activity& activity : profile.activities) {
    const bool mark = activity.kind == Kind::Annotation && activity.name->starts_with(kStepPrefix);
    if ((mark || (activity.kind == Kind::Runtime && activity.correlation != 0)) &&
        processes.try_emplace(mark ? 0 : activity.correlation, activity.process).first->second !=
            activity.process) {
      throw Unreadable("it merges several processes. Import the file of each instead");
    }
  }
}

}  // namespace

struct Reader::Fields {
  Value phase, category, name, process, thread, start, duration, id, metadata;

  [[nodiscard]] std::string pairing() const {
    const bool nested = phase.text == "B" || phase.text == "E";
    return nested ? process.characters() + " " + thread.characters()
                  : id.characters() + "/" + category.characters();
  }
};

void Reader::feed(std::string_view piece) {
  unread_.append(piece);
  fed_bytes_ += piece.size();
  // A long value is tried again only when there is twice as much of it.
  if (unread_.size() >= retry_at_) {
    read(false);
    retry_at_ = std::min(2 * unread_.size(), kMaxValueBytes + 1);
  }
  if (unread_.size() > kMaxValueBytes) {
    throw Unreadable(!other_kind_.empty() && !has_events_
                         ? what_it_is()
                         : "it goes on for over " + std::to_string(kMaxValueBytes >> 20U) +
                               " MiB with no event");
  }
}

std::unique_ptr<Profile> Reader::finish() {
  read(true);
  // The format lets a bare array stay open.
  const bool at_rest =
      state_ == State::Events && bare_array_ && unread_.find_first_not_of(", \t\r\n") == std::string::npos;
  profile_->cut_short =
      state_ != State::Done && !at_rest && (state_ != State::Lost || lost_in_ != State::Header);
  if (profile_->activities.empty()) {
    throw Unreadable(what_it_is());
  }
  profile_->move_calls_to_devices();
  refuse_merged(*profile_);
  mend_false_times(*profile_);
  profile_->shift(base_time_);
  return std::move(profile_);
}

std::string Reader::what_it_is() const {
  if (state_ == State::Start) {
    return "it is empty";
  }
  if (!has_events_ && !other_kind_.empty()) {
    return "it is " + other_kind_ + ", not a torch.profiler trace";
  }
  if (profile_->cut_short) {
    return "it ends before its first event";
  }
  return has_events_ ? "it holds no events that can be read"
                     : "it is not a torch.profiler trace: it has no traceEvents";
}

void Reader::read(bool whole) {
  std::string_view rest = unread_;
  while (state_ != State::Done) {
    const State before = state_;
    const size_t taken = state_ == State::Lost ? find_way_back(rest, whole) : take_unit(rest, whole);
    rest.remove_prefix(taken);
    if (taken == 0 && state_ == before) {
      break;
    }
  }
  if (state_ == State::Done && rest.find_first_not_of(" \t\r\n\0"sv) != std::string_view::npos) {
    throw Unreadable("it goes on after the end of its JSON");
  }
  unread_.erase(0, unread_.size() - rest.size());
}

size_t Reader::take_unit(std::string_view text, bool whole) {
  bool malformed = false;
  for (const bool lenient : {false, true}) {
    Scanner scanner(text, lenient, whole);
    try {
      read_unit(scanner);
      return scanner.position();
    } catch (const Malformed&) {
      count_failed_scan(scanner.position());
      malformed = true;
    } catch (const Unfinished&) {
      malformed = false;
      if (!whole) {
        break;
      }
    }
  }
  if (!malformed) {
    return 0;
  }
  profile_->unreadable += state_ == State::Events ? 1 : 0;
  lost_in_ = std::exchange(state_, State::Lost);
  return std::min(text.find_first_not_of(", \t\r\n"), text.size() - 1) + 1;
}

// The search for the next event starts just after the start of a bad one, so text can be scanned many times.
void Reader::count_failed_scan(size_t bytes) {
  wasted_bytes_ += bytes + kBytesPerFailure;
  if (wasted_bytes_ > kWasteAllowance + (kMaxWastePerByte * fed_bytes_)) {
    throw Unreadable("too much of it is damaged");
  }
}

size_t Reader::find_way_back(std::string_view text, bool whole) {
  const size_t end = whole ? text.size() : text.size() - std::min(text.size(), kLookAhead + 1);
  for (size_t at = text.find_first_of(",\""); at < end; at = text.find_first_of(",\"", at + 1)) {
    if (lost_in_ == State::Events && starts_event(text.substr(at))) {
      state_ = State::Events;
      return at;
    }
    if (!bare_array_ && starts_header(text.substr(at))) {
      state_ = State::Header;
      return at;
    }
  }
  return end;
}

void Reader::read_unit(Scanner& scanner) {
  while (scanner.peek() == ',' && state_ != State::Start) {
    scanner.skip();
  }
  if (scanner.peek() == 0) {
    throw Unfinished();
  }
  switch (state_) {
    case State::Start: read_start(scanner); break;
    case State::Header: read_header(scanner); break;
    default: read_event(scanner); break;
  }
}

void Reader::read_start(Scanner& scanner) {
  const char first = scanner.peek();
  if (first != '{' && first != '[') {
    throw Unreadable("it is not a torch.profiler trace: it does not start as JSON does");
  }
  scanner.skip();
  bare_array_ = first == '[';
  state_ = bare_array_ ? State::Events : State::Header;
}

void Reader::read_header(Scanner& scanner) {
  if (scanner.peek() == '}') {
    scanner.skip();
    state_ = State::Done;
    return;
  }
  const std::string_view key = scanner.key();
  if (key == "traceEvents" && scanner.peek() == '[') {
    scanner.skip();
    has_events_ = true;
    state_ = State::Events;
    return;
  }
  // Said before the value is read, since it may be too long to read.
  if (key == "nodes") {
    other_kind_ = "an execution trace";
  } else if (key == "segments" || key == "device_traces") {
    other_kind_ = "a memory snapshot";
  }
  const Value value = scanner.value(Scanner::Place::Member);
  if (",}\0"sv.find(scanner.peek()) == std::string_view::npos) {
    throw Malformed();
  }
  note_header(key, value);
}

void Reader::note_header(std::string_view key, const Value& value) {
  TraceOrigin& origin = profile_->origin;
  if (key == "baseTimeNanoseconds") {
    const auto exact =
        value.integer().value_or(static_cast<int64_t>(std::clamp(value.real().value_or(0), 0.0, 4e18)));
    base_time_ = std::clamp<Nanos>(exact, 0, kLatest);
  } else if (key == "host_name") {
    origin.host = value.characters();
  } else if (key == "distributedInfo" && value.type == Value::Type::Object) {
    for_each_member(value.text, [&](std::string_view name, const Value& number) {
      origin.rank = name == "rank" ? number.integer() : origin.rank;
      origin.world_size = name == "world_size" ? number.integer() : origin.world_size;
    });
  }
}

void Reader::read_event(Scanner& scanner) {
  const char first = scanner.peek();
  scanner.skip();
  if (first == ']') {
    state_ = bare_array_ ? State::Done : State::Header;
    return;
  }
  if (first != '{') {
    has_events_ ? throw Malformed()
                : throw Unreadable("it is not a torch.profiler trace: its list holds no events");
  }
  Fields event;
  scanner.members('}', 0, [&](std::string_view key, const Value& value) {
    constexpr std::array<std::pair<std::string_view, Value Fields::*>, 9> kPlaces{{
        {"ph", &Fields::phase},
        {"cat", &Fields::category},
        {"name", &Fields::name},
        {"pid", &Fields::process},
        {"tid", &Fields::thread},
        {"ts", &Fields::start},
        {"dur", &Fields::duration},
        {"args", &Fields::metadata},
        {"id", &Fields::id},
    }};
    for (const auto& [name, place] : kPlaces) {
      if (key == name) {
        event.*place = value;
        return;
      }
    }
  });
  // A bare quote before a brace can seem to close the event.
  Scanner ahead = scanner;
  while (ahead.peek() == ',') {
    ahead.skip();
  }
  if ("{]\0"sv.find(ahead.peek()) == std::string_view::npos && event.start.is_null()) {
    throw Malformed();
  }
  add(event);
}

void Reader::add(const Fields& event) {
  const char phase = event.phase.text.size() == 1 ? event.phase.text.front() : '\0';
  has_events_ = has_events_ || phase != 0;
  // Names of lanes, arrows between events, and the profiler's marks of its own window.
  if ("Mstf"sv.find(phase) != std::string_view::npos || event.category.text == "Trace" ||
      (phase == 'i' && event.category.is_null() && !event.process.integer())) {
    return;
  }
  const std::optional<Nanos> start = event.start.microseconds();
  if (phase == 0 || !start || std::abs(*start) > kLatest) {
    ++profile_->unreadable;
    return;
  }
  if (phase == 'E' || phase == 'e') {
    end_range(event, *start);
    return;
  }
  const Nanos duration = phase == 'X' ? event.duration.microseconds().value_or(0) : 0;
  profile_->mistimed += duration < 0 ? 1 : 0;
  // The legacy profiler has no categories, and names its lanes instead.
  const bool is_legacy_op = event.category.is_null() && event.process.text == "CPU functions";
  Activity& activity = profile_->add({.start = *start,
                                      .end = *start + std::clamp<Nanos>(duration, 0, kLatest / 4),
                                      .process = lane_of(event.process),
                                      .thread = static_cast<ThreadId>(lane_of(event.thread)),
                                      .async = phase == 'b'},
                                     is_legacy_op ? Value{.text = "cpu_op"} : event.category, event.name,
                                     event.metadata.type == Value::Type::Object ? event.metadata.text : "");
  if (phase == 'B' || phase == 'b') {
    open_[event.pairing()].push_back(&activity);
  }
}

void Reader::end_range(const Fields& event, Nanos time) {
  // An end with no begin is ordinary: the profiler started while the range was open.
  if (const auto open = open_.find(event.pairing()); open != open_.end()) {
    Activity& activity = *open->second.back();
    activity.end = std::max(activity.start, time);
    open->second.pop_back();
    if (open->second.empty()) {
      open_.erase(open);
    }
  }
}

}  // namespace otelprof::kineto
