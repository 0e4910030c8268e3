#include "base/fd.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

#include <fmt/format.h>

#include "ripstop/errors.h"

namespace ripstop {

std::string errno_text() {
  return std::generic_category().message(errno);
}

int check_system(int result, std::string_view action) {
  if (result < 0) throw Error(fmt::format("cannot {}: {}", action, errno_text()));
  return result;
}

Fd& Fd::operator=(Fd&& other) noexcept {
  const Fd previous(std::exchange(fd_, other.release()));
  return *this;
}

Fd::~Fd() {
  if (fd_ >= 0) ::close(fd_);
}

Fd Fd::duplicate() const {
  return Fd(check_system(::fcntl(fd_, F_DUPFD_CLOEXEC, 0), "duplicate a descriptor"));
}

std::size_t write_fully(const Fd& fd, std::span<const std::byte> bytes) {
  std::size_t written = 0;
  while (written < bytes.size()) {
    const ssize_t count = ::write(fd.get(), bytes.data() + written, bytes.size() - written);
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) break;
    written += static_cast<std::size_t>(count);
  }
  return written;
}

Mapping::Mapping(const Fd& file, Access access) : owner_pid_(::getpid()) {
  struct stat status{};
  check_system(::fstat(file.get(), &status), "read a file's size");
  const auto size = static_cast<std::size_t>(status.st_size);
  if (size == 0) return;
  const int protection = access == Access::kRead ? PROT_READ : PROT_READ | PROT_WRITE;
  const int kind = access == Access::kPrivate ? MAP_PRIVATE | MAP_NORESERVE : MAP_SHARED;
  void* address = ::mmap(nullptr, size, protection, kind, file.get(), 0);
  if (address == MAP_FAILED) {
    throw Error(fmt::format("cannot map {} bytes: {}", size, errno_text()));
  }
  if (access != Access::kPrivate) ::madvise(address, size, MADV_DONTFORK);
  bytes_ = {static_cast<std::byte*>(address), size};
}

Mapping::~Mapping() {
  // In a forked child the range is free, and may hold something else by now.
  if (!bytes_.empty() && ::getpid() == owner_pid_) ::munmap(bytes_.data(), bytes_.size());
}

Fd create_memory_file(std::size_t size) {
  Fd file(check_system(::memfd_create("ripstop", MFD_CLOEXEC), "create shared memory"));
  check_system(::ftruncate(file.get(), static_cast<off_t>(size)), "size shared memory");
  return file;
}

Fd memory_file_of(std::string_view content) {
  Fd file = create_memory_file(0);
  if (write_fully(file, bytes_of(content)) < content.size()) check_system(-1, "fill shared memory");
  return file;
}

}  // namespace ripstop
