// A state on disk. Its frozen tensors lie in a file of their own, which later states share.
#pragma once

#include <filesystem>
#include <span>
#include <string>
#include <vector>

#include "base/fd.h"
#include "ripstop/state.h"

namespace ripstop {

/// Moves the tensors that `state` lists under kFrozenField into a snapshot of their own.
Snapshot split_off_frozen(Snapshot& state);

/// Notes in `state` that its frozen tensors are in `name`, in the same folder.
void refer_to_frozen(Snapshot& state, const std::string& name);

/// Whether `path` can be read, and holds exactly these tensors.
bool holds_tensors(const std::filesystem::path& path, std::span<const Tensor> tensors);

/// The state of a split model, from its stages' parts. Of each name the first counts.
Snapshot join_parts(std::span<const Snapshot> parts);
/// The same from files of safetensors, into a memory file.
Fd join_files(std::span<const Fd> parts);

/// A memory file with the snapshot as safetensors.
Fd to_memory_file(const Snapshot& snapshot);

/// The whole state as one safetensors file. Throws StorageError or FormatError.
Fd open_state(const std::filesystem::path& path);

}  // namespace ripstop
