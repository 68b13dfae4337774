#include "python/tensor_memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <vector>

#include "python/layout.h"

namespace otelprof::python::tensor_memory {
namespace {

// Never released, since Python may be gone by then.
pybind11::handle address_function;

}  // namespace

void find_storages_with(const pybind11::object& data_address) { address_function = data_address.inc_ref(); }

uint64_t storage_address(pybind11::handle tensor) {
  return address_function ? address_function(tensor).cast<uint64_t>() : 0;
}

// The kernel makes the copy, so memory that has been unmapped or protected gives an error and not a signal.
bool copy_if_resident(uint64_t address, std::span<std::byte> to) {
  static const auto page_size = static_cast<uint64_t>(sysconf(_SC_PAGESIZE));
  const uint64_t first_page = address - (address % page_size);
  const uint64_t length = address + to.size() - first_page;
  std::vector<unsigned char> pages((length + page_size - 1) / page_size);
  // NOLINTBEGIN(performance-no-int-to-ptr)
  return mincore(reinterpret_cast<void*>(first_page), length, pages.data()) == 0 &&
         std::ranges::all_of(pages, [](unsigned char state) { return (state & 1U) != 0; }) &&
         layout::copy(to.data(), reinterpret_cast<const void*>(address), to.size());
  // NOLINTEND(performance-no-int-to-ptr)
}

}  // namespace otelprof::python::tensor_memory
