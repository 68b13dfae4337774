#include "channel/trail.h"

#include <algorithm>
#include <cstring>
#include <vector>

#include "base/json_writer.h"
#include "base/site.h"
#include "base/utf8.h"

namespace otelprof {
namespace {

template <size_t Size>
std::string text_of(const std::array<char, Size>& text) {
  return valid_utf8({text.data(), strnlen(text.data(), Size)});
}

}  // namespace

void write(Json& out, const Trail::Call& call) {
  const char* ended = call.is_unwatched ? "launched" : "done";
  const char* state = call.unix_end != 0 ? ended : "open";
  const std::vector sizes(call.sizes.begin(),
                          call.sizes.begin() + std::min<size_t>(call.dimensions, call.sizes.size()));
  const Site site{text_of(call.site.file), call.site.line, text_of(call.site.function)};
  out.array(call.group, call.sequence, text_of(call.kind), call.has_failed ? "failed" : state, call.bytes,
            text_of(call.dtype), sizes, call.peer, site, call.unix_start, call.unix_end, call.step,
            kPhaseLabels[std::min(index(call.phase), index(Phase::Other))]);
}

void write(Json& out, const Trail::Group& group) {
  out.object("name", text_of(group.name), "description", text_of(group.description), "members",
             text_of(group.members), "is_on_device", group.is_on_device, "launched", group.launched);
}

std::string to_json(const Trail& trail) {
  const uint64_t last = __atomic_load_n(&trail.last_ticket, __ATOMIC_ACQUIRE);
  const size_t count =
      std::min<size_t>(__atomic_load_n(&trail.group_count, __ATOMIC_ACQUIRE), Trail::kMaxGroups);
  const std::vector groups(trail.groups.begin(), trail.groups.begin() + count);
  std::vector<Trail::Call> calls;
  for (uint64_t ticket = last - std::min<uint64_t>(last, Trail::kMaxCalls) + 1; ticket <= last; ++ticket) {
    const Trail::Call& shared = trail.calls[ticket % Trail::kMaxCalls];
    const Trail::Call call = shared;
    // A newer call may have taken its place during the copy.
    if (__atomic_load_n(&shared.ticket, __ATOMIC_ACQUIRE) == ticket &&
        static_cast<size_t>(call.group) < count) {
      calls.push_back(call);
    }
  }
  return json_object("groups", groups, "calls", calls);
}

}  // namespace otelprof
