#include "checkpoint/store.h"

#include <fcntl.h>

#include <algorithm>
#include <charconv>
#include <set>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "base/hash.h"
#include "checkpoint/safetensors.h"
#include "checkpoint/state_file.h"
#include "ripstop/errors.h"

namespace ripstop {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kManifestSuffix = ".json";
constexpr std::string_view kFileSuffix = ".safetensors";
constexpr std::string_view kFrozenSuffix = ".frozen.safetensors";

std::string file_name(CheckpointNumber number, std::string_view suffix) {
  return fmt::format("{:06}{}", number, suffix);
}

struct Entry {
  CheckpointNumber number;
  std::string suffix;
};

/// The files that are named like the store's own, newest first. It never touches any other.
std::vector<Entry> list(const fs::path& directory) {
  std::vector<Entry> entries;
  std::error_code error;
  for (const auto& item : fs::directory_iterator(directory, error)) {
    const std::string name = item.path().filename();
    CheckpointNumber number = 0;
    const char* suffix = std::from_chars(name.data(), name.data() + name.size(), number).ptr;
    if (name == file_name(number, suffix)) entries.push_back({number, suffix});
  }
  if (error) {
    throw StorageError(fmt::format("cannot list {}: {}", directory.string(), error.message()));
  }
  std::ranges::sort(entries, std::greater{}, &Entry::number);
  return entries;
}

void verify_file(const fs::path& path, const FileChecksum& expected) {
  if (!fs::exists(path)) throw FormatError(fmt::format("{} is missing", path.string()));
  const Mapping file(open_file(path, O_RDONLY), Mapping::Access::kRead);
  if (file.bytes().size() != expected.bytes) {
    throw FormatError(fmt::format("{} is damaged: it has {} bytes instead of {}", path.string(),
                                  file.bytes().size(), expected.bytes));
  }
  if (sha256(file.bytes()) != expected.sha256) {
    throw FormatError(fmt::format("{} is damaged: it does not match its checksum", path.string()));
  }
}

}  // namespace

std::string stored_job_id(const fs::path& directory) {
  std::error_code ignored;
  if (!fs::is_directory(directory, ignored)) return {};
  for (const Entry& entry : list(directory)) {
    if (entry.suffix != kManifestSuffix) continue;
    try {
      return read_manifest(read_file(directory / file_name(entry.number, entry.suffix))).id;
    } catch (const Error&) {
      continue;  // It is damaged, or its writer has just pruned it.
    }
  }
  return {};
}

CheckpointStore::CheckpointStore(FileSystem& disk, fs::path directory, std::size_t keep)
    : disk_(disk), directory_(std::move(directory)), keep_(keep) {
  make_directories(directory_);
}

fs::path CheckpointStore::file_path(CheckpointNumber number) const {
  return directory_ / file_name(number, kFileSuffix);
}

fs::path CheckpointStore::frozen_path(CheckpointNumber number) const {
  return directory_ / file_name(number, kFrozenSuffix);
}

fs::path CheckpointStore::manifest_path(CheckpointNumber number) const {
  return directory_ / file_name(number, kManifestSuffix);
}

Manifest CheckpointStore::read(CheckpointNumber number) const {
  const fs::path path = manifest_path(number);
  const std::string text = read_file(path);
  try {
    return read_manifest(text);
  } catch (const FormatError& error) {
    throw FormatError(fmt::format("{} is damaged: {}", path.string(), error.what()));
  } catch (const StorageError& error) {
    throw StorageError(fmt::format("cannot read {}: {}", path.string(), error.what()));
  }
}

void CheckpointStore::verify(const Manifest& manifest) const {
  std::map<fs::path, FileChecksum> files;
  for (const auto& [number, checksum] : manifest.checksums) files[file_path(number)] = checksum;
  for (const auto& [number, part] : manifest.frozen)
    files[frozen_path(part.number)] = part.checksum;
  for (const auto& [path, checksum] : files) verify_file(path, checksum);
}

CheckpointStore::Recovery CheckpointStore::inspect() {
  Recovery recovery;
  for (const Entry& entry : list(directory_)) {
    recovery.last_number = std::max(recovery.last_number, entry.number);
    if (entry.suffix != kManifestSuffix) continue;
    try {
      const Manifest manifest = read(entry.number);
      if (!recovery.manifest) {
        verify(manifest);
        checksums_ = manifest.checksums;
        frozen_ = manifest.frozen;
        recovery.manifest = manifest;
      }
      manifests_[entry.number] = manifest;
    } catch (const FormatError& error) {
      if (!recovery.manifest) recovery.damage.emplace_back(error.what());
      recovery.damaged.push_back(entry.number);
    }
  }
  if (!recovery.manifest && !recovery.damaged.empty()) {
    throw StorageError(
        fmt::format("no checkpoint is whole: {}.\nRestore {} from a copy, or give a new --dir.",
                    fmt::join(recovery.damage, "; "), directory_.string()));
  }
  return recovery;
}

CheckpointStore::Recovery CheckpointStore::recover() {
  Recovery recovery = inspect();
  for (const CheckpointNumber number : recovery.damaged) {
    const auto set_aside = [this](const fs::path& path) {
      if (fs::exists(path)) disk_.rename(path, path.string() + ".damaged");
    };
    set_aside(manifest_path(number));
    if (checksums_.contains(number)) continue;
    set_aside(file_path(number));
    const auto from_here = [&](const auto& item) { return item.second.number == number; };
    if (std::ranges::none_of(frozen_, from_here)) set_aside(frozen_path(number));
  }
  return recovery;
}

FileChecksum CheckpointStore::write(const fs::path& path, std::span<const std::byte> bytes) {
  disk_.write_atomically(path, bytes);
  return {bytes.size(), sha256(bytes)};
}

FrozenFile CheckpointStore::write_frozen(CheckpointNumber number, const Snapshot& frozen) {
  if (!frozen_.empty()) {
    const FrozenFile& latest = frozen_.rbegin()->second;
    if (holds_tensors(frozen_path(latest.number), frozen.tensors)) return latest;
  }
  const Mapping file(to_memory_file(frozen), Mapping::Access::kRead);
  return {number, write(frozen_path(number), file.bytes())};
}

void CheckpointStore::write_file(CheckpointNumber number, std::span<const std::byte> bytes) {
  Snapshot state = read_safetensors(bytes);
  const Snapshot frozen = split_off_frozen(state);
  if (frozen.tensors.empty()) {
    checksums_[number] = write(file_path(number), bytes);
    return;
  }
  const FrozenFile part = write_frozen(number, frozen);
  frozen_[number] = part;
  refer_to_frozen(state, frozen_path(part.number).filename());
  const Mapping rest(to_memory_file(state), Mapping::Access::kRead);
  checksums_[number] = write(file_path(number), rest.bytes());
}

void CheckpointStore::commit(Manifest manifest) {
  manifest.checksums.clear();
  manifest.frozen.clear();
  for (const CheckpointNumber number : manifest.files()) {
    manifest.checksums[number] = checksums_.at(number);
    if (frozen_.contains(number)) manifest.frozen[number] = frozen_.at(number);
  }
  disk_.write_atomically(manifest_path(manifest.number), bytes_of(write_manifest(manifest)));
  checksums_ = manifest.checksums;
  frozen_ = manifest.frozen;
  const CheckpointNumber number = manifest.number;
  manifests_[number] = std::move(manifest);
  prune(number);
}

void CheckpointStore::prune(CheckpointNumber newest) {
  const auto states = [this] {
    return static_cast<std::size_t>(std::ranges::count_if(
        manifests_, [](const auto& item) { return item.second.holds_state(); }));
  };
  // Manifests go first, so that a crash in between leaves none without its files.
  // Numbers above the newest are from a launch in which this host got further.
  while (states() > keep_ && manifests_.begin()->first != newest) {
    disk_.remove(manifest_path(manifests_.begin()->first));
    manifests_.erase(manifests_.begin());
  }
  std::set<CheckpointNumber> needed;
  std::set<CheckpointNumber> needed_frozen;
  for (const auto& [number, manifest] : manifests_) {
    needed.merge(manifest.files());
    for (const auto& [file, part] : manifest.frozen) needed_frozen.insert(part.number);
  }
  for (const Entry& entry : list(directory_)) {
    if (entry.suffix.ends_with(kPartialSuffix) ||
        (entry.suffix == kFileSuffix && !needed.contains(entry.number)) ||
        (entry.suffix == kFrozenSuffix && !needed_frozen.contains(entry.number))) {
      disk_.remove(directory_ / file_name(entry.number, entry.suffix));
    }
  }
}

}  // namespace ripstop
