#include "ripstop/results.h"

#include <fcntl.h>

#include <algorithm>
#include <memory>

#include <fmt/format.h>

#include "base/file_system.h"
#include "checkpoint/safetensors.h"
#include "checkpoint/state_file.h"
#include "checkpoint/store.h"
#include "ripstop/errors.h"
#include "worker/feed.h"

namespace ripstop {
namespace {

/// Returns the positions in a stream that the file has.
std::string restore_file(const std::filesystem::path& path, State& state) {
  const Mapping file(open_state(path), Mapping::Access::kRead);
  Snapshot snapshot = read_safetensors(file.bytes());
  const JobOptions defaults;
  Feed feed(defaults);
  feed.take_from(snapshot);
  state.restore(snapshot);
  return feed.shards();
}

}  // namespace

std::optional<Place> restore_checkpoint(const std::filesystem::path& directory, State& state) {
  if (std::error_code ignored; !std::filesystem::is_directory(directory, ignored)) {
    throw StorageError(fmt::format("there is no run folder {}.", directory.string()));
  }
  const std::filesystem::path folder = directory / kCheckpointsFolderName;
  if (std::error_code ignored; !std::filesystem::exists(folder, ignored)) return std::nullopt;
  FileSystem disk;
  CheckpointStore store(disk, folder, SIZE_MAX);
  const Manifest manifest = store.inspect().manifest.value_or(Manifest{});
  std::optional<Place> place;
  const auto restore = [&](const auto& call) {
    if (place || call.spec.kind != CallKind::kSteps || !call.file) return;
    place = {call.cursor.step, call.cursor.epoch, call.cursor.step_in_epoch,
             restore_file(store.file_path(*call.file), state)};
  };
  if (manifest.open) restore(*manifest.open);
  std::for_each(manifest.finished.rbegin(), manifest.finished.rend(), restore);
  return place;
}

void restore_export(const std::filesystem::path& file, State& state) {
  restore_file(file, state);
}

Snapshot map_safetensors(const std::filesystem::path& file) try {
  const auto mapping =
      std::make_shared<Mapping>(open_file(file, O_RDONLY), Mapping::Access::kPrivate);
  Snapshot snapshot = read_safetensors(mapping->bytes());
  snapshot.memory = mapping;
  return snapshot;
} catch (const FormatError& error) {
  throw StorageError(
      fmt::format("{} is no whole safetensors file: {}.", file.string(), error.what()));
}

}  // namespace ripstop
