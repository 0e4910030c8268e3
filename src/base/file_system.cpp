#include "base/file_system.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>

#include <fmt/format.h>

#include "ripstop/errors.h"

namespace ripstop {
namespace {

namespace fs = std::filesystem;

[[noreturn]] void fail(std::string_view action, const fs::path& path) {
  const std::string reason = errno_text();
  throw StorageError(fmt::format("cannot {} {}: {}", action, path.string(), reason));
}

}  // namespace

Fd open_file(const fs::path& path, int flags) {
  Fd file(::open(path.c_str(), flags | O_CLOEXEC, 0666));
  if (!file) fail("open", path);
  return file;
}

std::string read_file(const fs::path& path) {
  constexpr std::size_t kMostBytes = std::size_t{1} << 30;
  const Mapping file(open_file(path, O_RDONLY), Mapping::Access::kRead);
  if (file.bytes().size() > kMostBytes) {
    throw StorageError(fmt::format("cannot read {}: it has {} bytes, and the limit is {}",
                                   path.string(), file.bytes().size(), kMostBytes));
  }
  return std::string(text_of(file.bytes()));
}

void make_directories(const fs::path& path) {
  std::error_code error;
  fs::create_directories(path, error);
  if (error) {
    throw StorageError(fmt::format("cannot create {}: {}", path.string(), error.message()));
  }
}

void FileSystem::write(const fs::path& path, std::span<const std::byte> bytes) {
  const Fd file = open_file(path, O_WRONLY | O_CREAT | O_TRUNC);
  if (write_fully(file, bytes) < bytes.size() || ::fsync(file.get()) < 0) fail("write", path);
}

void FileSystem::rename(const fs::path& from, const fs::path& to) {
  if (std::rename(from.c_str(), to.c_str()) < 0) fail("rename", from);
}

void FileSystem::remove(const fs::path& path) {
  if (::unlink(path.c_str()) < 0 && errno != ENOENT) fail("remove", path);
}

void FileSystem::sync_directory(const fs::path& path) {
  // Some network file systems cannot sync a directory, and answer EINVAL.
  const Fd directory = open_file(path, O_RDONLY | O_DIRECTORY);
  if (::fsync(directory.get()) < 0 && errno != EINVAL) fail("sync", path);
}

void FileSystem::write_atomically(const fs::path& path, std::span<const std::byte> bytes,
                                  std::string_view writer) {
  fs::path partial = path;
  partial += writer;
  partial += kPartialSuffix;
  try {
    write(partial, bytes);
    rename(partial, path);
  } catch (const StorageError&) {
    remove(partial);  // On a full disk, give the space back.
    throw;
  }
  sync_directory(path.parent_path());
}

}  // namespace ripstop
