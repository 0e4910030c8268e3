// The safetensors format, in which snapshots travel between workers and lie on disk.
#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <vector>

#include "base/fd.h"
#include "ripstop/state.h"

namespace ripstop {

/// Lays out a snapshot, whose fields become the file's metadata. The snapshot must outlive it.
class SafetensorsWriter {
 public:
  /// Throws UsageError if a name is used twice, or if `read_safetensors` would refuse the file.
  explicit SafetensorsWriter(const Snapshot& snapshot);

  [[nodiscard]] std::size_t size_bytes() const { return size_bytes_; }
  /// All that comes before the first tensor.
  [[nodiscard]] std::string_view header() const { return header_; }
  void write(std::span<std::byte> out) const;
  /// Returns false, with the reason in `errno`, unless all was written.
  [[nodiscard]] bool write(const Fd& file) const;

 private:
  std::string header_;
  std::vector<const Tensor*> order_;
  std::size_t size_bytes_ = 0;
};

/// The result points into `bytes`. Throws FormatError.
Snapshot read_safetensors(std::span<const std::byte> bytes);

}  // namespace ripstop
