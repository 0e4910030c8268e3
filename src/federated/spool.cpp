#include "federated/spool.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>

#include <fmt/format.h>

#include "base/file_system.h"
#include "base/hash.h"
#include "ripstop/errors.h"

namespace ripstop::federated {
namespace {

namespace fs = std::filesystem;

[[noreturn]] void fail_to(std::string_view action) {
  const std::string reason = errno_text();
  throw StorageError(fmt::format("cannot {} a file of tensors: {}", action, reason));
}

Blob temporary(File file) {
  return {new File(std::move(file)), [](const File* last) {
            ::unlink(last->path.c_str());
            delete last;
          }};
}

template <class Call, class Byte>
void transfer(Call call, std::string_view action, const Fd& file, std::uint64_t offset,
              std::span<Byte> bytes) {
  while (!bytes.empty()) {
    const ssize_t count = call(file.get(), bytes.data(), bytes.size(), static_cast<off_t>(offset));
    if (count < 0 && errno == EINTR) continue;
    if (count == 0) errno = ENODATA;
    if (count <= 0) fail_to(action);
    bytes = bytes.subspan(count);
    offset += count;
  }
}

}  // namespace

Blob existing_file(const fs::path& path, std::uint64_t id) {
  std::error_code error;
  const std::uint64_t size = fs::file_size(path, error);
  if (error) throw StorageError(fmt::format("cannot read {}: {}", path.string(), error.message()));
  return std::make_shared<File>(File{path, size, id});
}

Spool::Spool(const fs::path& directory) : directory_(fs::absolute(directory)) {
  std::error_code ignored;
  fs::remove_all(directory_, ignored);
  make_directories(directory_);
}

fs::path Spool::new_path() const {
  return directory_ / fmt::format("{:x}.safetensors", random_id());
}

Blob Spool::adopt(const fs::path& path) {
  return temporary(*existing_file(path, random_id()));
}

Blob Spool::create(std::uint64_t size, std::uint64_t id) const {
  Blob blob = temporary({new_path(), size, id == 0 ? random_id() : id});
  const Fd file = open_blob(*blob, O_WRONLY | O_CREAT | O_EXCL);
  if (::ftruncate(file.get(), static_cast<off_t>(size)) < 0) fail_to("create");
  return blob;
}

void read_at(const Fd& file, std::uint64_t offset, std::span<std::byte> bytes) {
  transfer(::pread, "read", file, offset, bytes);
}

void write_at(const Fd& file, std::uint64_t offset, std::span<const std::byte> bytes) {
  transfer(::pwrite, "write", file, offset, bytes);
}

Fd open_blob(const File& file, int flags) {
  Fd opened(::open(file.path.c_str(), flags | O_CLOEXEC, 0666));
  if (!opened) fail_to("open");
  return opened;
}

}  // namespace ripstop::federated
