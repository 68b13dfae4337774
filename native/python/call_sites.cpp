#include "python/call_sites.h"

#include <span>
#include <unordered_map>

#include "base/utf8.h"
#include "model/names.h"
#include "python/layout.h"
#include "session/callbacks.h"
#include "session/collectives.h"

namespace otelprof::python::call_sites {
namespace {

constexpr size_t kMaxCodes = 4096;
constexpr int kMaxFrames = 256;

struct Code {
  // A new code object may have the address of an old one, but hardly its members' too.
  std::array<const void*, 3> members{};
  int first_line = 0;
  bool is_users = false;
  // Of an installed package other than torch.
  bool is_library = false;
  LoadingRole role = LoadingRole::None;
  uint32_t file_size = 0;
  std::string file_and_function;
};

struct Place {
  const Code* code = nullptr;
  ptrdiff_t offset = 0;
  uint64_t session = 0;

  bool operator==(const Place&) const = default;
};

// Each thread has its own, so that no op takes a lock.
struct ThreadSites {
  std::unordered_map<const PyCodeObject*, Code> codes;
  // By a few bits of the address, the latest code that was looked up. Each op looks up all its frames.
  std::array<std::pair<const PyCodeObject*, Code*>, 64> recent{};
  Place last;
  Place last_in_library;
};

thread_local ThreadSites own_sites;
// Never freed: another thread may be in an op as a session ends.
std::atomic<const Libraries*> libraries = nullptr;
std::atomic<uint64_t> session = 0;

const Code& describe(const PyCodeObject& object, ThreadSites& sites) {
  auto& recent = sites.recent[(reinterpret_cast<uintptr_t>(&object) >> 6U) % sites.recent.size()];
  if (recent.first != &object) {
    recent = {&object, &sites.codes[&object]};
  }
  Code& code = *recent.second;
  const std::array<const void*, 3> members{object.co_filename, object.co_name, object.co_linetable};
  if (code.members != members || code.first_line != object.co_firstlineno) {
    const own_time::ScopedLongSection timed(own_time::Account::Ops);
    // File and function must fit one record together.
    const std::string file(first_bytes(layout::read_text(object.co_filename), Names::kMaxBytes));
    // The interpreter's own code, such as that which follows `__init__`, has no line.
    const bool is_users = object.co_firstlineno != 0 && libraries.load()->is_users(file);
    const auto has = [&](const char* part) { return file.find(part) != std::string::npos; };
    const bool is_library = !is_users && has("-packages/") && !has("-packages/torch/") && !has("/otelprof/");
    const LoadingRole role = loading_role(file, layout::read_text(object.co_name));
    const bool can_be_site = is_users || is_library || role != LoadingRole::None;
    code = {members,
            object.co_firstlineno,
            is_users,
            is_library,
            role,
            static_cast<uint32_t>(file.size()),
            can_be_site ? file + layout::read_text(layout::qualified_name(object)) : ""};
    sites.last = {};
  }
  return code;
}

struct Found {
  Place place{.session = session};
  const PyCodeObject* object = nullptr;
};

uint32_t line_of(const Found& found) {
  const std::string_view table(PyBytes_AS_STRING(found.object->co_linetable),
                               PyBytes_GET_SIZE(found.object->co_linetable));
  return std::max(layout::line_at(table, found.place.code->first_line, found.place.offset), 0);
}

void emit_line(const Found& found, bool is_library) {
  if (found.object == nullptr) {
    Recorder::emit(CallSite{.is_library = is_library});
    return;
  }
  const Code& code = *found.place.code;
  Recorder::emit(CallSite{line_of(found), code.file_size, is_library}, code.file_and_function);
}

// The line that `site_of` would give, and the innermost that this has called in a library.
std::pair<Found, Found> find_lines(ThreadSites& sites) {
  if (sites.codes.size() >= kMaxCodes) {
    sites = {};
  }
  const void* address = layout::own_innermost_frame();
  Found own;
  Found library;
  Found stage;
  for (int depth = 0; address != nullptr && own.object == nullptr && depth < kMaxFrames; ++depth) {
    const layout::Frame frame = layout::own_frame(address);
    address = frame.caller;
    const auto* object = static_cast<const PyCodeObject*>(frame.code);
    if (frame.is_internal || object == nullptr || !PyCode_Check(object)) {
      continue;
    }
    const Code& code = describe(*object, sites);
    const Found found{{&code, frame.offset, session}, object};
    if (code.is_users) {
      own = found;
    } else if (code.role == LoadingRole::Fetch) {
      own = stage.object != nullptr ? stage : found;
    } else {
      stage = code.role == LoadingRole::Stage && stage.object == nullptr ? found : stage;
      library = code.is_library && library.object == nullptr ? found : library;
    }
  }
  return {own, library};
}

void copy_end(std::string_view text, std::span<char> room) {
  const size_t size = std::min(text.size(), room.size() - 1);
  text.copy(room.data(), size, text.size() - size);
}

void write_site(Trail::CallSite& site) noexcept try {
  if (!layout::is_trusted()) {
    return;
  }
  const auto [own, library] = find_lines(own_sites);
  if (const Found& found = own.object != nullptr ? own : library; found.object != nullptr) {
    const std::string_view both = found.place.code->file_and_function;
    const size_t split = found.place.code->file_size;
    copy_end(both.substr(0, split), site.file);
    copy_end(both.substr(split), site.function);
    site.line = static_cast<int32_t>(line_of(found));
  }
} catch (const std::bad_alloc&) {
  return;
}

void emit_innermost_of_user(ThreadSites& sites) {
  const auto [own, library] = find_lines(sites);
  if (std::exchange(sites.last, own.place) != own.place) {
    emit_line(own, false);
    sites.last_in_library = Found().place;
  }
  if (std::exchange(sites.last_in_library, library.place) != library.place) {
    emit_line(library, true);
  }
}

}  // namespace

void begin_session(const Libraries& given) {
  if (libraries == nullptr) {
    libraries = new Libraries(given);
  }
  ++session;
  callbacks::find_call_sites_with(emit);
  collectives::find_sites_with(write_site);
}

void emit() noexcept {
  try {
    if (layout::is_trusted() && libraries != nullptr) {
      emit_innermost_of_user(own_sites);
    }
  } catch (const std::bad_alloc&) {
    Recorder::emit(CallSite{});
  }
}

}  // namespace otelprof::python::call_sites
