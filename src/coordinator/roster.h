#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "coordinator/effects.h"
#include "coordinator/settings.h"

namespace ripstop {

enum class Phase : std::uint8_t {
  kStarting,  ///< Running the script up to the job's present call.
  kWaiting,   ///< At a call, without the state.
  kMember,    ///< Holds the state or is loading it. Barriers wait for it.
  kExiting,   ///< Has run the script to its end.
  kMonitor,   ///< No worker, but the monitor process.
};

/// The coordinator's view of one worker.
struct Seat {
  HostId host = 0;
  int pid = 0;  ///< 0 until its process exists.
  Phase phase = Phase::kStarting;
  std::optional<Ticket> recall;    ///< Until it answers that, it speaks to an earlier coordinator.
  bool awaited = false;            ///< It is recalled, and has had the state.
  std::optional<Recalled> report;  ///< Its answer from within a call, until that is judged.
  std::optional<Enter> early;      ///< A call that the job has not come to.
  Reached reached = Reached::kNothing;  ///< In `call`, before it was detached.
  std::uint32_t call = 0;               ///< The last that it entered.
  bool joined = false;                  ///< It has caught up.
  std::string_view leaving;             ///< The cause, if it is to leave at the next boundary.
  std::optional<Request> request;       ///< Set while it waits at a barrier.
  std::optional<BufferId> offer;        ///< With that request.
  std::optional<std::uint32_t> stage;   ///< None while it has the whole model.
  bool owed_whole = false;    ///< Its split call has ended, and it waits for the checkpoint.
  std::uint32_t engines = 0;  ///< Its share of the latest step.
  std::string device;
  std::optional<TimeUse> step_time;  ///< A moving average.
  Millis silent_for{0};
  std::optional<Millis> busy_for;  ///< In user code since its last progress.
};

/// The coordinator's view of one host.
struct Quota {
  std::string name;
  std::uint32_t target = 0;
  std::uint64_t seniority = 0;  ///< Lower for one that came earlier.
  bool leaving = false;
  /// For another host than the coordinator's, the time that it has reported since the last tick.
  /// So its workers are never blamed for the network's silence.
  std::optional<Millis> elapsed;
  std::string trouble;  ///< Why its last worker is gone.

  std::uint32_t retired = 0;
  std::uint32_t finished = 0;
  std::uint32_t failed_starts = 0;
  std::uint32_t killed_starts = 0;
};

/// Who is there, who leads, and whom to replace.
class Roster {
 public:
  Roster(Effects& effects, std::uint64_t generation) : effects_(effects), generation_(generation) {}

  [[nodiscard]] std::map<WorkerId, Seat>& seats() { return seats_; }
  [[nodiscard]] const std::map<WorkerId, Seat>& seats() const { return seats_; }
  [[nodiscard]] Seat& at(WorkerId worker) { return *index_.at(worker); }
  [[nodiscard]] bool has(WorkerId worker) const { return index_.contains(worker); }
  [[nodiscard]] std::map<HostId, Quota>& hosts() { return hosts_; }
  [[nodiscard]] const std::map<HostId, Quota>& hosts() const { return hosts_; }
  [[nodiscard]] Quota& host_of(WorkerId worker) { return hosts_.at(at(worker).host); }
  [[nodiscard]] std::vector<WorkerId> on(HostId host) const;
  /// By host and then by id, which is the order of rank.
  [[nodiscard]] std::vector<WorkerId> in(Phase phase) const;
  [[nodiscard]] std::vector<WorkerId> members() const { return in(Phase::kMember); }
  [[nodiscard]] std::optional<WorkerId> leader() const { return leader_; }
  [[nodiscard]] std::uint32_t target() const;
  [[nodiscard]] std::uint64_t generation() const { return generation_; }

  void set_target(HostId host, std::uint32_t workers);
  /// Spawns workers up to each host's target, or marks the newest beyond it as leaving. Returns the
  /// new.
  std::vector<WorkerId> staff();

  /// New workers are numbered after `worker`.
  void reserve(WorkerId worker) { last_id_ = std::max(last_id_, worker); }
  WorkerId spawn(HostId host, Phase phase);
  /// Takes a worker that an earlier coordinator has spawned.
  Seat& adopt(HostId host, WorkerId worker);
  void erase(WorkerId worker);

  /// Notes that a member has caught up.
  void join(WorkerId worker);
  /// Has a member catch up again.
  void send_back(WorkerId worker);
  /// Logs that a worker takes no further part, and gives up its leadership.
  void log_departure(WorkerId worker, std::string_view cause, const std::string& message = {},
                     const std::string& details = {});

  /// One worker fewer is wanted on that worker's host, until the next `set_target`.
  void retire(WorkerId worker) { ++host_of(worker).retired; }
  /// The same for a worker that has finished the script, except that the job keeps one seat: if the
  /// leader is lost, somebody has to run the script's end again.
  void count_finished(WorkerId worker) { ++host_of(worker).finished; }
  /// A worker ended before it caught up. After too many in a row, it is not replaced.
  void count_false_start(WorkerId worker, bool by_signal);

  void appoint(WorkerId worker);
  /// Makes sure that a member which has caught up leads, if there is one.
  void elect();

 private:
  [[nodiscard]] std::uint64_t joined_count() const;

  Effects& effects_;
  std::map<WorkerId, Seat> seats_;
  std::unordered_map<WorkerId, Seat*> index_;  // Each message looks up its sender.
  std::map<HostId, Quota> hosts_;
  std::optional<WorkerId> leader_;
  WorkerId last_id_ = 0;
  std::uint64_t generation_;
};

}  // namespace ripstop
