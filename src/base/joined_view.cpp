#include "base/joined_view.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>

#include <fmt/format.h>

#include "base/fd.h"
#include "ripstop/errors.h"

namespace ripstop {
namespace {

std::span<std::byte> reserve(std::size_t size) {
  void* address = ::mmap(nullptr, size, PROT_READ | PROT_WRITE,
                         MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (address == MAP_FAILED) {
    throw Error(fmt::format("cannot map {} bytes: {}", size, errno_text()));
  }
  ::madvise(address, size, MADV_DONTFORK);
  return {static_cast<std::byte*>(address), size};
}

/// Fails unless all parts are whole pages of shared mappings.
bool map_again(std::span<const std::span<const std::byte>> parts, std::span<std::byte> whole) {
  const auto page = static_cast<std::size_t>(::sysconf(_SC_PAGESIZE));
  std::byte* next = whole.data();
  return std::ranges::all_of(parts, [&](std::span<const std::byte> part) {
    if (part.size() % page != 0) return false;
    // With an old size of 0, mremap leaves the original in place. The move is a second call,
    // because a refusal with a fixed address would leave a hole there.
    void* twin = ::mremap(const_cast<std::byte*>(part.data()), 0, part.size(), MREMAP_MAYMOVE);
    if (twin == MAP_FAILED) return false;
    if (::mremap(twin, part.size(), part.size(), MREMAP_MAYMOVE | MREMAP_FIXED, next) != next) {
      throw Error(fmt::format("cannot move a mapping: {}", errno_text()));
    }
    next += part.size();
    return true;
  });
}

}  // namespace

JoinedView::JoinedView(std::span<const std::span<const std::byte>> parts) : owner_pid_(::getpid()) {
  std::size_t size = 0;
  for (const auto part : parts) size += part.size();
  if (size == 0) return;
  bytes_ = reserve(size);
  if (map_again(parts, bytes_)) return;
  ::munmap(bytes_.data(), size);
  bytes_ = reserve(size);
  std::byte* next = bytes_.data();
  for (const auto part : parts) next = std::ranges::copy(part, next).out;
}

JoinedView::~JoinedView() {
  // As for a Mapping: in a forked child the range may hold something else.
  if (!bytes_.empty() && ::getpid() == owner_pid_) ::munmap(bytes_.data(), bytes_.size());
}

}  // namespace ripstop
