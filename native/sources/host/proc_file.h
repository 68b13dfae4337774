#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>

namespace otelprof {

// Gives the calling thread an empty table of file descriptors. False where that is forbidden.
bool take_own_descriptors();

// A small file of the kernel's that is read again and again. If it is missing, it reads as empty.
class ProcFile {
 public:
  // Unless it `stays_open`, it is opened for each read. It never allocates.
  ProcFile(std::string_view path, bool stays_open);
  ~ProcFile();
  ProcFile(const ProcFile&) = delete;
  ProcFile& operator=(const ProcFile&) = delete;

  // The text lasts until the next call.
  std::string_view read();

 private:
  [[nodiscard]] long open() const;

  std::array<char, 512> path_{};
  bool stays_open_;
  long descriptor_ = -1;
  std::array<char, 1024> text_{};
};

// The field at this place among those that spaces separate, in decimal or after `0x`. 0 if there is none.
int64_t number_at(std::string_view text, size_t place);

}  // namespace otelprof
