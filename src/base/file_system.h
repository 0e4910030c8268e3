#pragma once

#include <cstddef>
#include <filesystem>
#include <span>
#include <string>
#include <string_view>

#include "base/fd.h"

namespace ripstop {

/// Every operation by which checkpoints change the disk. Tests override them to fail or cut one.
/// All throw StorageError.
class FileSystem {
 public:
  virtual ~FileSystem() = default;

  /// Creates or truncates `path`, writes `bytes`, and syncs them.
  virtual void write(const std::filesystem::path& path, std::span<const std::byte> bytes);
  virtual void rename(const std::filesystem::path& from, const std::filesystem::path& to);
  virtual void remove(const std::filesystem::path& path);
  virtual void sync_directory(const std::filesystem::path& path);

  /// Replaces `path` so that a crash at any moment leaves the old file or the new one, whole.
  /// Writers that may meet at one path must differ in `writer`, a part of the partial file's name.
  void write_atomically(const std::filesystem::path& path, std::span<const std::byte> bytes,
                        std::string_view writer = {});
};

/// The suffix of a file that `write_atomically` has not finished.
inline constexpr std::string_view kPartialSuffix = ".partial";

/// open(2), close-on-exec. Throws StorageError.
Fd open_file(const std::filesystem::path& path, int flags);

/// Throws StorageError, also for a file of over 1 GiB.
std::string read_file(const std::filesystem::path& path);

/// Creates `path` and its parents unless they exist. Throws StorageError.
void make_directories(const std::filesystem::path& path);

}  // namespace ripstop
