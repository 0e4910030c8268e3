#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

#include "cluster/event_log.h"
#include "federated/records.h"
#include "federated/spool.h"
#include "report/tensorboard_log.h"

namespace ripstop::federated {

// An experiment's folder has all its state. Round N's record and files lie in rounds/, and the
// record, which is written last, is its commit. "Round" 0 is the initial model. A record has
// `parts`, and whatever it was committed with. All of this throws StorageError.

/// None if the experiment has not begun.
std::optional<std::uint64_t> last_round(const std::filesystem::path& folder);
json::object read_round(const std::filesystem::path& folder, std::uint64_t number);
/// The state after that round.
Files parts_after(const std::filesystem::path& folder, std::uint64_t number);
/// Gives a new folder the rounds so far. Files are linked where they can be.
void copy_rounds(const std::filesystem::path& from, const std::filesystem::path& to);

/// Of the nodes' replies: `samples`, their mean `loss`, and the mean `metrics` of the held-out
/// samples `before` and `after` training, with their number.
json::object pool_replies(const json::object& replies);

/// Writes an experiment's folder, which it has to itself until `end`.
class Journal {
 public:
  Journal(const std::filesystem::path& folder, std::uint64_t nodes, bool tensorboard);

  [[nodiscard]] const Spool& spool() const { return spool_; }

  /// Writes round 0, in place of an earlier one. There must be no later round.
  void begin(json::object record, const Files& parts);
  /// Adds the next round, and moves the files of `changed` into the folder. Files that it replaces
  /// are removed, unless it is to keep the `history`.
  void commit(json::object record, const Files& changed, bool history);
  void log_evaluation(const json::object& replies);
  /// With "done", final.safetensors becomes the last model.
  void end(std::string_view event, const std::string& message);

 private:
  void log(std::string_view event, const json::object& fields);
  void log_round(const json::object& replies);
  void warn_of_failures(const json::object& replies);

  std::filesystem::path folder_;
  Fd lock_;
  Spool spool_;
  EventLog events_;
  std::optional<TensorBoardLog> tensorboard_;
  std::optional<std::uint64_t> last_;
  double time_ = 0;
};

}  // namespace ripstop::federated
