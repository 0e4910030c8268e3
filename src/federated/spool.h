// Models and updates lie in files, so that no size of either is bound by memory.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <span>
#include <string>

#include "base/fd.h"

namespace ripstop::federated {

/// A file that never changes once it has been handed on.
struct File {
  std::filesystem::path path;
  std::uint64_t size = 0;
  std::uint64_t id = 0;  ///< Random. Copies on other machines have the same.
};
using Blob = std::shared_ptr<const File>;
using Files = std::map<std::string, Blob>;

/// A file that stays. Throws StorageError.
Blob existing_file(const std::filesystem::path& path, std::uint64_t id);

/// A folder of files, each of which is removed with its last Blob. Any thread may use it.
class Spool {
 public:
  /// Removes what an earlier process has left, so the caller must have the folder to itself.
  explicit Spool(const std::filesystem::path& directory);

  /// A path at which nothing is yet.
  [[nodiscard]] std::filesystem::path new_path() const;
  /// Takes over a finished file. Throws StorageError.
  [[nodiscard]] static Blob adopt(const std::filesystem::path& path);
  /// A file of `size` zeros, with a new id if `id` is 0. Throws StorageError.
  [[nodiscard]] Blob create(std::uint64_t size, std::uint64_t id = 0) const;

 private:
  std::filesystem::path directory_;
};

// These throw StorageError, which names no path, since it may go to another site.
void read_at(const Fd& file, std::uint64_t offset, std::span<std::byte> bytes);
void write_at(const Fd& file, std::uint64_t offset, std::span<const std::byte> bytes);
Fd open_blob(const File& file, int flags);

}  // namespace ripstop::federated
