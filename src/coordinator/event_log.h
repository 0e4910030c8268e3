#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

#include "base/fd.h"
#include "base/json.h"

namespace ripstop {

/// Appends to a run folder's events.jsonl. Only the holder of the folder's lock may have one.
class EventLog {
 public:
  /// Drops a last line that a crash has cut off. Throws StorageError.
  explicit EventLog(const std::filesystem::path& directory);

  /// Returns the line. What a full disk refuses is kept, up to a limit, and written later.
  std::string append(std::string_view event, const json::object& fields);

  /// Why there are lines that are not on disk, if there are.
  [[nodiscard]] const std::optional<std::string>& trouble() const { return trouble_; }

 private:
  std::filesystem::path path_;
  Fd file_;
  std::string unwritten_;
  std::optional<std::string> trouble_;
};

/// What the end of events.jsonl says about a job that is not running.
struct LastEvents {
  std::string state = "interrupted";  ///< Or "finished", "stopped" or "failed".
  std::string message;
  std::uint64_t next_step = 0;
  std::uint64_t epoch = 0;
  json::value loss;
  json::value checkpoint_step;
};

/// None if the folder has no event log. Throws StorageError.
std::optional<LastEvents> read_last_events(const std::filesystem::path& directory);

}  // namespace ripstop
