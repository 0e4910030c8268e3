#pragma once

#include <filesystem>

#include "base/json.h"

namespace ripstop {

/// All that `ripstop report` shows of a live or finished run, in one pass over its events. The size
/// does not grow with the run. It has the keys of `Curves` and `Timeline`, the `state` that
/// `ripstop status` gives, `damaged_lines` and `cut_off`. Its texts need not be valid UTF-8. Throws
/// StorageError.
json::object read_report(const std::filesystem::path& directory);

}  // namespace ripstop
