#include "session/collectives.h"

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <ctime>
#include <mutex>
#include <utility>

#include "session/callbacks.h"

namespace otelprof::collectives {
namespace {

struct OpenRange {
  uint64_t token = 0;
  uint64_t ticket = 0;
};

struct State {
  Trail::Call* find(uint64_t ticket) const {
    Trail::Call& call = trail->calls[ticket % Trail::kMaxCalls];
    return ticket != 0 && call.ticket == ticket ? &call : nullptr;
  }

  std::mutex mutex;
  std::shared_ptr<Channel> channel;
  Trail* trail = &own;
  // By ticket, the launch and the ranges that have not ended.
  std::array<int, Trail::kMaxCalls> unfinished{};
  std::array<OpenRange, Trail::kMaxCalls> ranges{};
  size_t open_ranges = 0;
  bool keeps_stale_events = false;
  Trail own;
};

std::atomic<State*> current = nullptr;
std::atomic<void (*)(Trail::CallSite&)> site_writer = nullptr;
// Guards the making of the state, and `latest_channel`, which may be set before that.
std::mutex sharing;
auto& latest_channel = *new std::weak_ptr<Channel>;
// The ticket of the launch that this thread is in, and whether that has opened a range.
constinit thread_local uint64_t launching = 0;
constinit thread_local bool has_range = false;

// A forked child does not have its parent's channel, and has groups of its own.
std::unique_lock<std::mutex> lock_sharing() {
  [[maybe_unused]] static const int registered =
      pthread_atfork([] { sharing.lock(); }, [] { sharing.unlock(); },
                     [] {
                       sharing.unlock();
                       current = nullptr;
                       latest_channel.reset();
                     });
  return std::unique_lock(sharing);
}

// A process that launches no collective needs none. It is never destroyed: torch's threads may outlive ours.
State* state(bool makes = false) noexcept try {
  if (makes && current == nullptr) {
    std::unique_lock lock = lock_sharing();
    if (current == nullptr) {
      current = new State();
    }
    const std::shared_ptr<Channel> channel = latest_channel.lock();
    lock.unlock();
    share_through(channel);
  }
  return current;
} catch (const std::exception&) {
  return nullptr;
}

Nanos unix_now() {
  timespec now{};
  clock_gettime(CLOCK_REALTIME, &now);
  return (now.tv_sec * kSecond) + now.tv_nsec;
}

// As torch reads a variable that is a switch.
bool is_switched_on(const char* variable, bool if_unset) {
  const char* value =
      std::getenv(variable);  // NOLINT(concurrency-mt-unsafe): torch reads it on this thread too
  return value == nullptr ? if_unset : std::string_view("0fFnN").find(value[0]) == std::string_view::npos;
}

// A dump of the flight recorder queries the CUDA events of its entries, with no lock held. With blocking
// waits no entry is ever retired, and without the cache an event is destroyed with its work.
bool flight_recorder_keeps_stale_events() {
  return is_switched_on("TORCH_NCCL_BLOCKING_WAIT", false) || is_switched_on("NCCL_BLOCKING_WAIT", false) ||
         !is_switched_on("TORCH_NCCL_CUDA_EVENT_CACHE", true);
}

template <size_t Size>
void copy(std::string_view text, std::array<char, Size>& to) {
  to[text.copy(to.data(), Size - 1)] = '\0';
}

std::string text_of(std::span<const uint64_t> members) {
  std::string text;
  for (size_t first = 0, last = 0; first < members.size(); first = ++last) {
    const bool rises = first + 1 < members.size() && members[first + 1] > members[first];
    const uint64_t stride = rises ? members[first + 1] - members[first] : 0;
    while (rises && last + 1 < members.size() && members[last + 1] - members[last] == stride) {
      ++last;
    }
    text += (first != 0 ? "," : "") + std::to_string(members[first]);
    text += last != first ? "-" + std::to_string(members[last]) : "";
    text += stride > 1 ? "/" + std::to_string(stride) : "";
  }
  return text;
}

int32_t index_of(const Trail& trail, const OtelprofGroup& group) {
  const std::string_view name = std::string_view(group.name).substr(0, sizeof(Trail::Group::name) - 1);
  for (uint32_t at = 0; at < trail.group_count; ++at) {
    const Trail::Group& known = trail.groups[at];
    if (known.size == group.size && known.is_on_device == group.is_on_device && name == known.name.data()) {
      return static_cast<int32_t>(at);
    }
  }
  return trail.group_count < Trail::kMaxGroups ? kOtelprofNewGroup : kOtelprofNoGroup;
}

// Under the mutex.
void finish_part(State& own, uint64_t ticket) {
  if (Trail::Call* call = own.find(ticket);
      call != nullptr && --own.unfinished[ticket % Trail::kMaxCalls] == 0) {
    call->unix_end = unix_now();
    if (callbacks::awake() && !call->is_unwatched) {
      Recorder::emit(CollectiveEnd{ticket});
    }
  }
}

}  // namespace

void share_through(const std::shared_ptr<Channel>& channel) {
  const std::unique_lock outer = lock_sharing();
  latest_channel = channel;
  if (State* own = current) {
    const std::scoped_lock lock(own->mutex);
    if (Trail* next = channel ? &channel->control().trail : &own->own; next != own->trail) {
      *next = *own->trail;
      own->trail = next;
      own->channel = channel;
    }
  }
}

void find_sites_with(void (*write_site)(Trail::CallSite&)) { site_writer = write_site; }

int32_t find_group(const OtelprofGroup* group) {
  const own_time::Section timed;
  State* own = state(true);
  if (own == nullptr) {
    return kOtelprofNoGroup;
  }
  const std::scoped_lock lock(own->mutex);
  return index_of(*own->trail, *group);
}

int32_t add_group(const OtelprofGroup* group) {
  const std::string members = text_of({group->members, group->members != nullptr ? group->size : 0});
  State& own = *state();
  const std::scoped_lock lock(own.mutex);
  Trail& trail = *own.trail;
  if (index_of(trail, *group) == kOtelprofNewGroup) {
    Trail::Group& added =
        trail.groups[trail.group_count] = {.size = group->size, .is_on_device = group->is_on_device};
    own.keeps_stale_events = own.keeps_stale_events || flight_recorder_keeps_stale_events();
    copy(group->name, added.name);
    copy(group->description, added.description);
    copy(members.size() < added.members.size() ? members : "", added.members);
    __atomic_store_n(&trail.group_count, trail.group_count + 1, __ATOMIC_RELEASE);
  }
  return index_of(trail, *group);
}

bool may_dump_flight_recorder() {
  State* own = state();
  if (own == nullptr) {
    return false;
  }
  const std::scoped_lock lock(own->mutex);
  return !own->keeps_stale_events;
}

uint64_t begin_launch(const OtelprofLaunch* launch) {
  const own_time::Section timed;
  if (launch->group < 0) {
    if (callbacks::awake()) {
      Recorder::emit(Loss{"collectives", "table_full"});
    }
    return 0;
  }
  Trail::Call call{
      .group = launch->group, .peer = launch->peer, .bytes = launch->bytes, .unix_start = unix_now()};
  call.dimensions = static_cast<uint8_t>(std::min<size_t>(launch->dimensions, call.sizes.size()));
  std::copy_n(launch->sizes, call.dimensions, call.sizes.begin());
  copy(launch->kind, call.kind);
  copy(launch->dtype, call.dtype);
  if (auto* write_site = site_writer.load(); write_site != nullptr && callbacks::connected()) {
    write_site(call.site);
  }
  State& own = *state();
  const std::scoped_lock lock(own.mutex);
  Trail& trail = *own.trail;
  Trail::Group& group = trail.groups[launch->group];
  const std::string_view kind = launch->kind;
  call.sequence = kind == "send" || kind == "recv" ? 0 : ++group.launched;
  call.step = own.channel ? own.channel->control().position.number : 0;
  call.phase = own.channel ? own.channel->control().position.phase : Phase::Other;
  launching = trail.last_ticket + 1;
  Trail::Call& shared = trail.calls[launching % Trail::kMaxCalls];
  __atomic_store_n(&shared.ticket, 0, __ATOMIC_SEQ_CST);
  shared = call;
  __atomic_store_n(&shared.ticket, launching, __ATOMIC_RELEASE);
  __atomic_store_n(&trail.last_ticket, launching, __ATOMIC_RELEASE);
  own.unfinished[launching % Trail::kMaxCalls] = 1;
  if (callbacks::awake()) {
    Recorder::emit(CollectiveLaunch{launching, launch->kind, launch->bytes, group.size}, group.name.data());
  }
  return launching;
}

void end_launch(uint64_t ticket, OtelprofLaunched outcome) {
  const own_time::Section timed;
  launching = 0;
  const bool opened_range = std::exchange(has_range, false);
  if (State* own = outcome != kOtelprofWatched ? state() : nullptr) {
    const std::scoped_lock lock(own->mutex);
    if (Trail::Call* call = own->find(ticket)) {
      call->has_failed = outcome == kOtelprofFailed;
      call->is_unwatched =
          own->trail->groups[call->group].is_on_device || (outcome == kOtelprofUnwatched && !opened_range);
      finish_part(*own, ticket);
    }
  }
}

void end_work(uint64_t ticket, bool has_failed) {
  if (State* own = state()) {
    const std::scoped_lock lock(own->mutex);
    if (Trail::Call* call = own->find(ticket)) {
      call->has_failed = has_failed;
      finish_part(*own, ticket);
    }
  }
}

void wait_failed() {
  if (State* own = state()) {
    const std::scoped_lock lock(own->mutex);
    if (Trail::Call* call = own->find(own->trail->last_ticket)) {
      call->has_failed = true;
      call->unix_end = unix_now();
    }
  }
}

void range_began(uint64_t token) {
  if (State* own = launching != 0 ? state() : nullptr) {
    const std::scoped_lock lock(own->mutex);
    // A device's work goes on after its range.
    if (const Trail::Call* call = own->find(launching);
        call == nullptr || own->trail->groups[call->group].is_on_device) {
      return;
    }
    has_range = true;
    // The oldest is most likely one that never ends, as a send does that nobody waits for.
    if (own->open_ranges == own->ranges.size()) {
      std::shift_left(own->ranges.begin(), own->ranges.end(), 1);
      --own->open_ranges;
    }
    own->ranges[own->open_ranges++] = {token, launching};
    ++own->unfinished[launching % Trail::kMaxCalls];
  }
}

void range_ended(uint64_t token) {
  if (State* own = state()) {
    const std::scoped_lock lock(own->mutex);
    const std::span open = std::span(own->ranges).first(own->open_ranges);
    if (const auto found = std::ranges::find(open, token, &OpenRange::token); found != open.end()) {
      finish_part(*own, found->ticket);
      std::shift_left(found, open.end(), 1);
      --own->open_ranges;
    }
  }
}

}  // namespace otelprof::collectives
