#pragma once

#include <cstddef>
#include <filesystem>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/file_system.h"
#include "checkpoint/manifest.h"

namespace ripstop {

/// Within a run folder.
inline constexpr std::string_view kCheckpointsFolderName = "checkpoints";

/// The checkpoints of one run folder. Checkpoint N is N.safetensors and the manifest N.json. The
/// manifest appears last and atomically, so it is the checkpoint's commit.
///
/// It belongs to one thread at a time, except for `file_path` and `manifest_path`.
class CheckpointStore {
 public:
  struct Recovery {
    std::optional<Manifest> manifest;       ///< The newest whole checkpoint.
    std::vector<std::string> damage;        ///< What is wrong with each newer one.
    std::vector<CheckpointNumber> damaged;  ///< Those, and older ones without a whole manifest.
    CheckpointNumber last_number = 0;       ///< The highest that any file has.
  };

  /// Keeps the last `keep` training states, and all that they refer to.
  CheckpointStore(FileSystem& disk, std::filesystem::path directory, std::size_t keep);

  /// Verifies checkpoints from the newest back, and changes no file. Throws StorageError if there
  /// are some and none is whole.
  Recovery inspect();
  /// The same, and then renames the damaged ones to *.damaged.
  Recovery recover();

  /// Writes a checkpoint's own file from a snapshot's bytes. Frozen tensors go into
  /// N.frozen.safetensors, unless an earlier such file has them. `open_state` joins the two.
  void write_file(CheckpointNumber number, std::span<const std::byte> bytes);

  /// Writes the manifest, whose files must all have been written, and removes old checkpoints.
  void commit(Manifest manifest);

  [[nodiscard]] std::filesystem::path file_path(CheckpointNumber number) const;
  [[nodiscard]] std::filesystem::path manifest_path(CheckpointNumber number) const;

 private:
  [[nodiscard]] Manifest read(CheckpointNumber number) const;
  [[nodiscard]] std::filesystem::path frozen_path(CheckpointNumber number) const;
  void verify(const Manifest& manifest) const;
  FileChecksum write(const std::filesystem::path& path, std::span<const std::byte> bytes);
  FrozenFile write_frozen(CheckpointNumber number, const Snapshot& frozen);
  void prune(CheckpointNumber newest);

  FileSystem& disk_;
  std::filesystem::path directory_;
  std::size_t keep_;
  std::map<CheckpointNumber, Manifest> manifests_;
  std::map<CheckpointNumber, FileChecksum> checksums_;
  std::map<CheckpointNumber, FrozenFile> frozen_;
};

/// The id of the job whose checkpoints are in `directory`, or empty. It needs no lock.
std::string stored_job_id(const std::filesystem::path& directory);

}  // namespace ripstop
