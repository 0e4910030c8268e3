#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/fd.h"
#include "base/json.h"

namespace ripstop {

/// In a job with several hosts, it marks an event that only one host's log has, and names the host.
inline constexpr std::string_view kLocalEventKey = "seen_by";

/// The present Unix time in whole microseconds, or if need be the first that is after `earlier`.
double time_after(double earlier);
std::string event_line(double time, std::string_view event, const json::object& fields);
std::optional<double> time_of(std::string_view line);
bool is_local_event(std::string_view line);

/// The whole lines of `text`, without their ends.
std::vector<std::string_view> lines_of(std::string_view text);

// These three pass over local events, and take a missing log for an empty one.
std::string read_events_after(const std::filesystem::path& directory, double time);
double last_time_in(std::string_view text);
double last_event_time(const std::filesystem::path& directory);

/// Of the events' format, which each `start` states.
inline constexpr std::uint64_t kEventsVersion = 1;
/// Throws StorageError if a newer release has written to this folder's log.
void check_events_version(const std::filesystem::path& directory);

/// Appends to a run folder's events.jsonl. Only the holder of the folder's lock may have one.
class EventLog {
 public:
  static constexpr std::size_t kMostUnwrittenBytes = std::size_t{64} << 20;

  /// Drops a last line that a crash has cut off. Throws StorageError.
  explicit EventLog(const std::filesystem::path& directory);

  /// What a full disk refuses is kept, up to a limit, and written later.
  void append(const std::string& line);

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
