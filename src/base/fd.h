// File descriptors and memory mappings that close themselves.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <utility>

namespace ripstop {

/// The text for the present `errno`.
std::string errno_text();

/// Returns `result`. If it is negative, throws Error with "cannot <action>" and `errno`.
int check_system(int result, std::string_view action);

class Fd {
 public:
  Fd() = default;
  explicit Fd(int fd) : fd_(fd) {}
  Fd(Fd&& other) noexcept : fd_(other.release()) {}
  Fd& operator=(Fd&& other) noexcept;
  ~Fd();

  [[nodiscard]] int get() const { return fd_; }
  explicit operator bool() const { return fd_ >= 0; }
  int release() { return std::exchange(fd_, -1); }
  [[nodiscard]] Fd duplicate() const;

 private:
  int fd_ = -1;
};

/// Writes until all of `bytes` is out or an error leaves its reason in `errno`. Returns the count.
std::size_t write_fully(const Fd& fd, std::span<const std::byte> bytes);

/// A whole file. Forked children do not inherit a shared mapping.
class Mapping {
 public:
  enum class Access : std::uint8_t { kRead, kWrite, kPrivate };

  Mapping(const Fd& file, Access access);
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;
  ~Mapping();

  [[nodiscard]] std::span<std::byte> bytes() const { return bytes_; }

 private:
  std::span<std::byte> bytes_;
  int owner_pid_;
};

/// Creates a zeroed anonymous file. It has no name in any file system, so it cannot leak and is
/// not bound by the size of /dev/shm. Pages cost memory only once they are touched.
Fd create_memory_file(std::size_t size);
Fd memory_file_of(std::string_view content);

inline std::span<const std::byte> bytes_of(std::string_view text) {
  return std::as_bytes(std::span(text));
}

inline std::string_view text_of(std::span<const std::byte> bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

}  // namespace ripstop
