#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "coordinator/effects.h"
#include "coordinator/settings.h"

namespace ripstop {

enum class Stage : std::uint8_t {
  kStarting,  ///< Running the script up to the job's present call.
  kWaiting,   ///< At a call, without the state.
  kMember,    ///< Holds the state or is loading it. Barriers wait for it.
  kExiting,   ///< Has run the script to its end.
  kMonitor,   ///< No worker, but the monitor process.
};

/// The coordinator's view of one worker.
struct Seat {
  int pid = 0;  ///< 0 until its process exists.
  Stage stage = Stage::kStarting;
  std::uint32_t call = 0;          ///< The last that it entered.
  bool joined = false;             ///< It has caught up.
  std::string_view leaving;        ///< The cause, if it is to leave at the next boundary.
  std::optional<Request> request;  ///< Set while it waits at a barrier.
  std::uint32_t engines = 0;       ///< Its share of the latest step.
  std::string device;
  std::optional<TimeUse> step_time;  ///< A moving average.
  Millis silent_for{0};
  std::optional<Millis> busy_for;  ///< In user code since its last progress.
};

/// Who is there, who leads, and whom to replace.
class Roster {
 public:
  explicit Roster(Effects& effects) : effects_(effects) {}

  [[nodiscard]] std::map<WorkerId, Seat>& seats() { return seats_; }
  [[nodiscard]] const std::map<WorkerId, Seat>& seats() const { return seats_; }
  [[nodiscard]] Seat& at(WorkerId worker) { return seats_.at(worker); }
  /// In order of id, which is the order of rank.
  [[nodiscard]] std::vector<WorkerId> in(Stage stage) const;
  [[nodiscard]] std::vector<WorkerId> members() const { return in(Stage::kMember); }
  [[nodiscard]] std::optional<WorkerId> leader() const { return leader_; }
  [[nodiscard]] std::uint32_t target() const { return target_; }
  [[nodiscard]] std::uint64_t generation() const { return generation_; }

  void set_target(std::uint32_t workers);
  /// Spawns workers up to the target, or marks the newest beyond it as leaving. Returns the new.
  std::vector<WorkerId> staff();

  WorkerId spawn(Stage stage);

  /// Notes that a member has caught up.
  void join(WorkerId worker);
  /// Logs that a worker takes no further part, and gives up its leadership.
  void log_departure(WorkerId worker, std::string_view cause, const std::string& message = {},
                     const std::string& details = {});

  /// One worker fewer is wanted until the next `set_target`.
  void retire();
  /// The same for a worker that has finished the script, except that one seat stays: if the leader
  /// is lost, somebody has to run the script's end again.
  void count_finished();
  /// A worker ended before it caught up. After too many in a row, it is not replaced.
  void count_false_start(bool by_signal);

  void appoint(WorkerId worker);
  /// Makes sure that a member which has caught up leads, if there is one.
  void elect();

 private:
  [[nodiscard]] std::uint64_t joined_count() const;

  Effects& effects_;
  std::map<WorkerId, Seat> seats_;
  std::optional<WorkerId> leader_;
  WorkerId last_id_ = 0;
  std::uint64_t generation_ = 0;
  std::uint32_t target_ = 0;
  std::uint32_t retired_ = 0;
  std::uint32_t finished_ = 0;
  std::uint32_t failed_starts_ = 0;
  std::uint32_t killed_starts_ = 0;
};

}  // namespace ripstop
