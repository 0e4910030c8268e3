// Reading what a job has left in its run folder.
#pragma once

#include <filesystem>
#include <optional>

#include "ripstop/data.h"
#include "ripstop/state.h"

namespace ripstop {

/// Restores `state` from the folder's newest whole checkpoint, and returns where its Job stood.
/// None means that there is no training state. It changes nothing in the folder. Throws what
/// `state` throws, or StorageError, also if a running job removes that checkpoint meanwhile.
std::optional<Place> restore_checkpoint(const std::filesystem::path& directory, State& state);

/// Restores `state` from a file that `Worker::export_tensors` has written.
void restore_export(const std::filesystem::path& file, State& state);

/// Any safetensors file, as a private mapping that is the snapshot's `memory`. Throws StorageError.
Snapshot map_safetensors(const std::filesystem::path& file);

}  // namespace ripstop
