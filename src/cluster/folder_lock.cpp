#include "cluster/folder_lock.h"

#include <fcntl.h>

#include <cerrno>
#include <string_view>

#include <fmt/format.h>

#include "base/file_system.h"
#include "ripstop/errors.h"

namespace ripstop {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kLockName = "lock";

struct flock whole_file() {
  struct flock lock{};
  lock.l_type = F_WRLCK;
  return lock;
}

}  // namespace

std::optional<int> lock_holder_of(const fs::path& directory) {
  const Fd file(::open((directory / kLockName).c_str(), O_RDONLY | O_CLOEXEC));
  struct flock lock = whole_file();
  const bool held = file && ::fcntl(file.get(), F_GETLK, &lock) == 0 && lock.l_type != F_UNLCK;
  return held ? std::optional(lock.l_pid) : std::nullopt;
}

Fd try_lock_run_folder(const fs::path& directory) {
  make_directories(directory);
  // A record lock, because unlike flock it does not pass to forked loader processes.
  Fd file = open_file(directory / kLockName, O_RDWR | O_CREAT);
  struct flock lock = whole_file();
  if (::fcntl(file.get(), F_SETLK, &lock) == 0) return file;
  if (errno == EACCES || errno == EAGAIN) return {};
  throw StorageError(fmt::format("cannot lock {}: {}. Give a --dir on a file system with locks.",
                                 directory.string(), errno_text()));
}

Fd lock_run_folder(const fs::path& directory) {
  if (Fd file = try_lock_run_folder(directory)) return file;
  throw StorageError(fmt::format(
      "another job (process {1}) is already running in {0}.\nStop it with `ripstop stop {0}`, or "
      "give a new --dir.",
      directory.string(), lock_holder_of(directory).value_or(0)));
}

}  // namespace ripstop
