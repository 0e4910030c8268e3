#include "federated/records.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>

#include <cerrno>
#include <utility>

#include <fmt/format.h>

#include "base/file_system.h"
#include "cluster/event_log.h"
#include "ripstop/errors.h"

namespace ripstop::federated {
namespace {

constexpr std::uint64_t kRecordVersion = 1;

Fd wait_for_turn(const std::filesystem::path& folder) {
  Fd file = open_file(folder / "records.lock", O_RDWR | O_CREAT);
  while (::flock(file.get(), LOCK_EX) < 0) {
    if (errno == EINTR) continue;
    throw StorageError(fmt::format("cannot lock {}: {}", folder.string(), errno_text()));
  }
  return file;
}

void restrict_to_user(const std::filesystem::path& path, mode_t mode) {
  if (::chmod(path.c_str(), mode) < 0) {
    throw StorageError(fmt::format("cannot close {} to others: {}", path.string(), errno_text()));
  }
}

bool is_there(const std::filesystem::path& path) {
  std::error_code ignored;
  return std::filesystem::status(path, ignored).type() != std::filesystem::file_type::not_found;
}

}  // namespace

Record::Record(std::filesystem::path path, std::string_view format)
    : path_(std::move(path)), format_(fmt::format("ripstop-{}", format)) {}

bool Record::exists() const {
  return is_there(path_);
}

json::object Record::read() const {
  if (!exists()) return {};
  try {
    const json::value record = parse_loose_object(read_file(path_));
    if (string_of(member(record, "format")) != format_) throw FormatError("it is another file");
    if (const auto version = count_of(member(record, "version")); version > kRecordVersion) {
      throw StorageError(
          fmt::format("{} has version {}, and this release reads up to {}. Upgrade Ripstop.",
                      path_.string(), version, kRecordVersion));
    }
    return object_of(member(record, "content"));
  } catch (const FormatError& error) {
    throw StorageError(
        fmt::format("{} is damaged: {}. Restore it from a backup.", path_.string(), error.what()));
  }
}

void Record::write(const json::object& content) const {
  const json::object record{{"format", format_}, {"version", kRecordVersion}, {"content", content}};
  FileSystem().write_atomically(path_, bytes_of(to_indented_text(record)));
}

void Record::change(const std::function<void(json::object&)>& edit) const {
  const Fd turn = wait_for_turn(path_.parent_path());
  const json::object before = read();
  json::object content = before;
  edit(content);
  if (content != before) write(content);
}

json::object& section(json::object& content, std::string_view key) {
  json::value& value = content[key];
  if (value.is_null()) value.emplace_object();
  object_of(value);
  return value.get_object();
}

std::filesystem::path private_folder(const std::filesystem::path& path) {
  make_directories(path);
  restrict_to_user(path, 0700);
  return std::filesystem::absolute(path);
}

Identity identity_in(const std::filesystem::path& folder) {
  const std::filesystem::path path = private_folder(folder) / "identity.pem";
  if (const Fd turn = wait_for_turn(folder); !is_there(path)) {
    FileSystem().write_atomically(path, bytes_of(Identity::create()));
    restrict_to_user(path, 0600);
  }
  try {
    return Identity(read_file(path));
  } catch (const FormatError& error) {
    throw StorageError(fmt::format("{} is damaged: {}.", path.string(), error.what()));
  }
}

double time_now() {
  return time_after(0);
}

}  // namespace ripstop::federated
