// Finds and reads a tensor's memory in ways that the job cannot notice. Both functions need the GIL.
#pragma once

#include <pybind11/pybind11.h>

#include <cstdint>
#include <span>

namespace otelprof::python::tensor_memory {

// Takes `torch._C._data_address`. `Tensor.data_ptr` asks for writable memory, and so makes torch copy a
// tensor that was cloned lazily.
void find_storages_with(const pybind11::object& data_address);
// 0 if the storage has been freed, or torch lacks that function. Throws for a tensor that has no storage.
uint64_t storage_address(pybind11::handle tensor);

// False unless all of that memory is in RAM already. A tensor may map a file that is huge, remote or cut
// short, and the job may never read it.
bool copy_if_resident(uint64_t address, std::span<std::byte> to);

}  // namespace otelprof::python::tensor_memory
