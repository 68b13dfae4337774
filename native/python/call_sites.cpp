#include "python/call_sites.h"

#include <unordered_map>

#include "base/utf8.h"
#include "model/names.h"
#include "python/layout.h"
#include "session/callbacks.h"

namespace otelprof::python::call_sites {
namespace {

constexpr size_t kMaxCodes = 4096;
constexpr int kMaxFrames = 256;

struct Code {
  // A new code object may have the address of an old one, but hardly its members' too.
  std::array<const void*, 3> members{};
  int first_line = 0;
  bool is_users = false;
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
  Place last;
};

thread_local ThreadSites own_sites;
// Never freed: another thread may be in an op as a session ends.
std::atomic<const Libraries*> libraries = nullptr;
std::atomic<uint64_t> session = 0;

const Code& describe(const PyCodeObject& object, ThreadSites& sites) {
  Code& code = sites.codes[&object];
  const std::array<const void*, 3> members{object.co_filename, object.co_name, object.co_linetable};
  if (code.members != members || code.first_line != object.co_firstlineno) {
    const callbacks::OwnTime counted;
    // File and function must fit one record together.
    const std::string file(first_bytes(layout::read_text(object.co_filename), Names::kMaxBytes));
    // The interpreter's own code, such as that which follows `__init__`, has no line.
    const bool is_users = object.co_firstlineno != 0 && libraries.load()->is_users(file);
    code = {members, object.co_firstlineno, is_users, static_cast<uint32_t>(file.size()),
            is_users ? file + layout::read_text(object.co_name) : ""};
    sites.last = {};
  }
  return code;
}

void emit_innermost_of_user(ThreadSites& sites) {
  if (sites.codes.size() >= kMaxCodes) {
    sites = {};
  }
  const void* address = layout::own_innermost_frame();
  for (int depth = 0; address != nullptr && depth < kMaxFrames; ++depth) {
    const layout::Frame frame = layout::own_frame(address);
    address = frame.caller;
    const auto* object = static_cast<const PyCodeObject*>(frame.code);
    if (frame.is_internal || object == nullptr || !PyCode_Check(object)) {
      continue;
    }
    if (const Code& code = describe(*object, sites); code.is_users) {
      if (const Place place{&code, frame.offset, session}; std::exchange(sites.last, place) != place) {
        const std::string_view table(PyBytes_AS_STRING(object->co_linetable),
                                     PyBytes_GET_SIZE(object->co_linetable));
        const int line = layout::line_at(table, code.first_line, frame.offset);
        Recorder::emit(CallSite{static_cast<uint32_t>(std::max(line, 0)), code.file_size},
                       code.file_and_function);
      }
      return;
    }
  }
  if (const Place nowhere{.session = session}; std::exchange(sites.last, nowhere) != nowhere) {
    Recorder::emit(CallSite{});
  }
}

}  // namespace

void begin_session(const Libraries& given) {
  if (libraries == nullptr) {
    libraries = new Libraries(given);
  }
  ++session;
  callbacks::find_call_sites_with(emit);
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
