// The lock by which one process at a time writes to a folder.
#pragma once

#include <filesystem>
#include <optional>

#include "base/fd.h"

namespace ripstop {

/// Creates the folder, and claims it until the result is closed or the process ends. Throws
/// StorageError if another job has it.
Fd lock_run_folder(const std::filesystem::path& directory);
/// The same, but none if another process has it.
Fd try_lock_run_folder(const std::filesystem::path& directory);
/// The other process that has it. Asking ends this process's own claim.
std::optional<int> lock_holder_of(const std::filesystem::path& directory);

}  // namespace ripstop
