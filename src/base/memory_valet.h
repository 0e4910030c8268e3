#pragma once

#include <cstddef>
#include <future>
#include <memory>

#include "base/fd.h"

namespace ripstop {

/// A zeroed memory file, mapped for writing.
struct SharedMemory {
  explicit SharedMemory(std::size_t size);

  Fd file;
  Mapping mapping;  ///< It may go on beyond the file's end.
};

/// To get fresh pages from the kernel takes several times as long as to fill them, and to give them
/// back is slow too. This does both on other threads.
class MemoryValet {
 public:
  /// Readies memory for a `take` of about that size, in place of what it had ready.
  void prepare(std::size_t size);
  std::unique_ptr<SharedMemory> take(std::size_t size);
  /// Drops a reference, which may be the last.
  void discard(std::shared_ptr<const void> memory);

 private:
  std::size_t prepared_size_ = 0;
  std::future<std::unique_ptr<SharedMemory>> prepared_;
  std::future<void> discarding_;
};

}  // namespace ripstop
