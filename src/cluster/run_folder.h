#pragma once

#include <filesystem>

namespace ripstop {

/// Creates a folder under runs/ that no other job has, named after `program` and the time. Throws
/// StorageError.
std::filesystem::path new_run_folder(const std::filesystem::path& program);

}  // namespace ripstop
