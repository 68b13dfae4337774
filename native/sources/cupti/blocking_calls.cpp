#include "sources/cupti/blocking_calls.h"

#include <dlfcn.h>
#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <span>

#include "record/recorder.h"

namespace otelprof::cupti {
namespace {

constexpr std::array<std::string_view, 3> kLibraries{"/libtorch_cuda.so", "/libc10_cuda.so",
                                                     "/libtorch_python.so"};

// What a call's time is. A copy waits only if it is to or from pageable memory, and is otherwise quick.
enum class Blocks : uint8_t { Always, Sometimes, InAllocator };
constexpr Nanos kQuickCall = 100 * kMicrosecond;

std::atomic<bool (*)()> wanted = nullptr;

// The number tells calls with the same parameters apart.
template <int kNumber, Blocks kBlocks, class... Parameters>
struct Forward {
  static int call(Parameters... arguments) {
    const Nanos start = monotonic_now();
    const int result = reinterpret_cast<int (*)(Parameters...)>(original.load())(arguments...);
    const Nanos time = monotonic_now() - start;
    if ((kBlocks == Blocks::Always || time > kQuickCall) && wanted.load()()) {
      Recorder::emit(DeviceWait{time, kBlocks == Blocks::InAllocator});
    }
    return result;
  }

  static inline std::atomic<void*> original = nullptr;
};

struct Watched {
  template <class Call>
  Watched(const char* name, Call /*unused*/)
      : name(name), replacement(reinterpret_cast<void*>(Call::call)), original(&Call::original) {}

  const char* name;
  void* replacement;
  std::atomic<void*>* original;
};

struct LoadedObject {
  std::string path;
  ElfW(Addr) base;
  std::span<const ElfW(Phdr)> segments;

  // glibc has made the addresses in the dynamic section absolute.
  [[nodiscard]] ElfW(Xword) dynamic(ElfW(Sxword) tag) const {
    const auto segment = std::ranges::find(segments, ElfW(Word){PT_DYNAMIC}, &ElfW(Phdr)::p_type);
    const auto* entry = segment != segments.end() ? at<const ElfW(Dyn)>(base + segment->p_vaddr) : nullptr;
    for (; entry != nullptr && entry->d_tag != DT_NULL; ++entry) {
      if (entry->d_tag == tag) {
        return entry->d_un.d_val;
      }
    }
    return 0;
  }

  template <class T>
  static T* at(ElfW(Addr) address) {
    return reinterpret_cast<T*>(address);  // NOLINT(performance-no-int-to-ptr)
  }

  // The linker makes whole pages of this segment read-only once it has filled them in.
  [[nodiscard]] bool replace(ElfW(Addr) entry, void* function) const {
    const auto page = static_cast<ElfW(Addr)>(sysconf(_SC_PAGESIZE));
    const bool is_protected = std::ranges::any_of(segments, [&](const ElfW(Phdr) & each) {
      const ElfW(Addr) start = base + each.p_vaddr;
      return each.p_type == PT_GNU_RELRO && start <= entry && entry / page < (start + each.p_memsz) / page;
    });
    void* const own_page = at<void>(entry - (entry % page));
    if (is_protected && mprotect(own_page, page, PROT_READ | PROT_WRITE) != 0) {
      return false;
    }
    std::atomic_ref(*at<void*>(entry)).store(function);
    return !is_protected || mprotect(own_page, page, PROT_READ) == 0;
  }

  // Where the linker looks, in its order.
  [[nodiscard]] void* resolve(const char* name) const {
    void* global = dlsym(RTLD_DEFAULT, name);
    return global != nullptr ? global : dlsym(dlopen(path.c_str(), RTLD_LAZY | RTLD_NOLOAD), name);
  }

  [[nodiscard]] bool watch(std::span<const Watched> calls) const {
    if (dynamic(DT_PLTREL) != DT_RELA ||
        std::min({dynamic(DT_JMPREL), dynamic(DT_SYMTAB), dynamic(DT_STRTAB)}) < base) {
      return false;
    }
    const auto* symbols = at<const ElfW(Sym)>(dynamic(DT_SYMTAB));
    const char* names = at<const char>(dynamic(DT_STRTAB));
    bool found = false;
    for (const ElfW(Rela) & entry :
         std::span(at<const ElfW(Rela)>(dynamic(DT_JMPREL)), dynamic(DT_PLTRELSZ) / sizeof(ElfW(Rela)))) {
      const std::string_view name = names + symbols[ELF64_R_SYM(entry.r_info)].st_name;
      const auto call =
          name.starts_with("cuda") ? std::ranges::find(calls, name, &Watched::name) : calls.end();
      if (void* original = call != calls.end() ? resolve(call->name) : nullptr) {
        *call->original = original;
        found = replace(base + entry.r_offset, call->replacement) || found;
      }
    }
    return found;
  }
};

bool watch_torch() {
  using enum Blocks;
  const std::array<Watched, 7> calls{{
      {"cudaStreamSynchronize", Forward<0, Always, void*>()},
      {"cudaEventSynchronize", Forward<1, Always, void*>()},
      {"cudaDeviceSynchronize", Forward<2, Always>()},
      {"cudaMemcpyAsync", Forward<3, Sometimes, void*, const void*, size_t, int, void*>()},
      {"cudaMemcpy", Forward<4, Sometimes, void*, const void*, size_t, int>()},
      {"cudaMalloc", Forward<5, InAllocator, void**, size_t>()},
      {"cudaFree", Forward<6, InAllocator, void*>()},
  }};
  std::vector<LoadedObject> libraries;
  dl_iterate_phdr(
      [](dl_phdr_info* loaded, size_t /*size*/, void* found) {
        const std::string_view path = loaded->dlpi_name;
        if (std::ranges::any_of(kLibraries, [&](std::string_view name) { return path.ends_with(name); })) {
          static_cast<std::vector<LoadedObject>*>(found)->push_back(
              {std::string(path), loaded->dlpi_addr, {loaded->dlpi_phdr, loaded->dlpi_phnum}});
        }
        return 0;
      },
      &libraries);
  return std::ranges::count_if(libraries, [&](const LoadedObject& each) { return each.watch(calls); }) != 0;
}

}  // namespace

bool watch_blocking_calls(bool (*is_wanted)()) {
  wanted = is_wanted;
  static const bool is_watching = watch_torch();
  return is_watching;
}

}  // namespace otelprof::cupti
