#pragma once

#include <cstddef>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "base/fd.h"
#include "report/events.h"

namespace ripstop {

/// Writes one launch's steps and evaluations to tensorboard/ in the run folder, and those of the
/// script's further Jobs to tensorboard/job-N/. One thread at a time may use it.
class TensorBoardLog {
 public:
  /// Touches no file, since the folder may still turn out to be another job's.
  explicit TensorBoardLog(const std::filesystem::path& directory);

  /// Takes a line of events.jsonl. What the disk refuses is kept, up to a limit, and tried again
  /// with the Job's next event. Returns a warning the first time that happens.
  std::optional<std::string> take(std::string_view line);

 private:
  struct File {
    std::filesystem::path path;
    std::string unwritten;
  };

  void write(const json::object& event, const Measurement& measurement);
  void flush(File& file);

  std::filesystem::path directory_;
  Course course_;
  std::map<std::size_t, File> files_;  // By Job.
  std::filesystem::path open_path_;    // Only one is open, for a script may have thousands of Jobs.
  Fd open_;
  std::optional<double> last_step_time_;
  bool warned_ = false;
};

}  // namespace ripstop
