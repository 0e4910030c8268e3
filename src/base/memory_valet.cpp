#include "base/memory_valet.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <utility>

namespace ripstop {
namespace {

/// Less is not worth a thread. It is also the room for error in a size, and as much as is faulted
/// in at a time, since that holds up the process's other calls to mmap.
constexpr std::size_t kPortionBytes = 1 << 20;

std::unique_ptr<SharedMemory> populated(std::size_t size) {
  auto memory = std::make_unique<SharedMemory>(size);
  std::byte* bytes = memory->mapping.bytes().data();
  for (std::size_t done = 0; done < size; done += kPortionBytes) {
    constexpr int kPopulateWrite = 23;  // Since Linux 5.14, which is later than some headers.
    if (::madvise(bytes + done, std::min(kPortionBytes, size - done), kPopulateWrite) < 0) break;
  }
  return memory;
}

}  // namespace

SharedMemory::SharedMemory(std::size_t size)
    : file(create_memory_file(size)), mapping(file, Mapping::Access::kWrite) {}

void MemoryValet::prepare(std::size_t size) {
  if (size < kPortionBytes) return;
  prepared_size_ = size + kPortionBytes;
  prepared_ = std::async(std::launch::async, populated, prepared_size_);
}

std::unique_ptr<SharedMemory> MemoryValet::take(std::size_t size) {
  if (!prepared_.valid() || size > prepared_size_ || size + (2 * kPortionBytes) < prepared_size_) {
    return std::make_unique<SharedMemory>(size);
  }
  std::unique_ptr<SharedMemory> memory = prepared_.get();
  check_system(::ftruncate(memory->file.get(), static_cast<off_t>(size)), "size shared memory");
  return memory;
}

void MemoryValet::discard(std::shared_ptr<const void> memory) {
  discarding_ =
      std::async(std::launch::async, [last = std::move(memory)]() mutable { last.reset(); });
}

}  // namespace ripstop
