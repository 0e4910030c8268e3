#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <tuple>
#include <utility>
#include <vector>

#include "coordinator/balancer.h"
#include "coordinator/effects.h"
#include "coordinator/ledger.h"
#include "coordinator/roster.h"
#include "coordinator/round.h"
#include "coordinator/settings.h"

namespace ripstop {

/// How a worker's process ended.
struct Exit {
  int signal = 0;  ///< 0 if it exited by itself, with `code`.
  int code = 0;
};

/// A worker that an earlier coordinator has started, or this one before it lost the host.
struct Survivor {
  WorkerId worker = 0;
  int pid = 0;
  bool has_state = false;
  bool monitor = false;
  bool leaving = false;
};

struct HostEntry {
  HostId id = 0;
  std::string name;
  std::uint32_t workers = 1;  ///< Wanted.
  std::vector<Survivor> survivors;
  WorkerId last_worker = 0;  ///< The highest number that it has heard of.
  bool remote = false;
};

/// What a coordinator must know of the one before, besides the ledger.
struct Succession {
  std::uint32_t term = 0;       ///< How many there were before.
  std::uint64_t next_step = 0;  ///< After the last that is known to be committed.
  std::uint64_t generation = 0;
};

/// The job's state machine. It does no I/O and reads no clock: messages and elapsed time go in,
/// and `take_effects` gives what is to be done about them.
///
/// Members move in lockstep through barriers, and each barrier leads to a boundary, a round or the
/// end of a call. Every input only records a fact; `advance` then does whatever has become
/// possible. That is why a worker may be lost between any two inputs.
///
/// coordinator.cpp has the inputs, barriers.cpp the way forward, agreement.cpp the comparison of
/// requests, states.cpp audits and captures, departures.cpp the losses, hosts.cpp the hosts' coming
/// and going, recalls.cpp the workers that outlive a coordinator, stages.cpp split models, and
/// monitor.cpp the monitor process.
class Coordinator {
 public:
  /// `manifest` is the checkpoint to resume, or an empty one. Either way it has the run's seed and
  /// threads, and the highest checkpoint number in use.
  Coordinator(RunSettings settings, Manifest manifest, const std::vector<HostEntry>& hosts,
              const Succession& succession = {});
  Coordinator(const Coordinator&) = delete;
  Coordinator& operator=(const Coordinator&) = delete;

  /// The process asked for by Spawn exists, and can be sent messages.
  void started(WorkerId worker, int pid);
  void receive(WorkerId worker, const ToCoordinator& message);
  /// Comes after the last of that worker's messages.
  void exited(WorkerId worker, Exit exit);
  /// A Save has ended, well or not.
  void saved();
  void tick(Millis elapsed);
  /// Time has passed on a remote host.
  void tick(HostId host, Millis elapsed);

  void add_host(const HostEntry& host);
  /// The host is out of reach, and its workers with it.
  void lose_host(HostId host, const std::string& message);
  /// Its workers leave at the next boundary. If no other host stays, that stops the job.
  void retire_host(HostId host, std::string cause);
  void scale(HostId host, std::uint32_t workers);
  /// Saves a checkpoint at the next boundary, and concludes.
  void stop(std::string cause);
  /// Concludes now.
  void abort(Outcome outcome);

  [[nodiscard]] Effects take_effects() { return std::exchange(effects_, {}); }
  [[nodiscard]] json::object status() const;

 private:
  struct Donation {
    std::optional<WorkerId> donor;
    std::optional<BufferId> state;
  };
  /// What has been done at the barrier where all members now wait.
  struct Barrier {
    std::optional<WorkerId> surveyor;
    std::map<std::uint32_t, Donation> parts;             // Of the state, by stage.
    std::map<WorkerId, std::optional<BufferId>> copies;  // Of the state, on other hosts.
    std::map<WorkerId, std::optional<std::vector<Digest>>> digests;
    bool audited = false;

    [[nodiscard]] bool awaits_answer() const;
  };
  /// A boundary's call and step.
  using Position = std::pair<std::uint32_t, std::uint64_t>;

  void take(WorkerId worker, const ToCoordinator& message);
  void handle(WorkerId worker, const Enter& entry);
  void handle(WorkerId worker, const Arrive& arrival);
  void handle(WorkerId worker, const Computed& computed);
  void handle(const UpdatePath& path);
  void log_pass(std::string event, std::uint32_t call, const Cursor& cursor, std::uint64_t samples,
                const Metrics& metrics, const json::object& more = {});
  void send(WorkerId worker, ToWorker message);
  void warn(const std::string& message);
  void fail(std::string message);

  void advance();
  /// The part of `advance` that an ordinary step needs.
  void move_members();
  void staff();
  void enter_early_calls();
  void skip_finished_calls();
  void skip(WorkerId worker);
  void regroup();
  [[nodiscard]] std::vector<WorkerId> waiting_at(std::uint32_t call) const;
  void cross_barrier(const std::vector<WorkerId>& members);
  bool all_agree(const std::vector<WorkerId>& members);
  bool agree(WorkerId first, WorkerId worker);
  void begin_round(const Request& request, const std::vector<WorkerId>& members);
  void cross_boundary(const Request& request, std::vector<WorkerId> members);
  bool share_first_state(const Cursor& cursor);
  bool checkpoint_if_due(const Request& request);
  bool admit_joiners(const Cursor& cursor);
  void admit(WorkerId worker, const Cursor& cursor, std::vector<BufferId> state,
             std::uint32_t stage);
  bool enough(std::size_t members);
  void log_pause(std::size_t workers);
  void end_call(const Request& request);
  void commit(Commit result);
  bool audit(const Cursor& cursor);
  /// A whole model is one stage.
  std::optional<BufferId> capture(std::uint32_t stage);
  /// The part of each stage, or nothing yet.
  std::vector<BufferId> capture_all();
  /// The same, and of a whole model a copy on each other host, which spares the network.
  std::vector<BufferId> capture_everywhere();
  void save(const Manifest& manifest, std::vector<BufferId> content);
  void release_barrier(bool sweep = true);

  [[nodiscard]] std::uint32_t stages() const { return stages_.value_or(1); }
  [[nodiscard]] bool is_split() const { return stages() > 1; }
  /// Returns false if it has refused the worker, or failed the job.
  bool accept_stages(WorkerId worker, const Enter& entry);
  bool enough_for_stages(std::size_t workers);
  /// How many members hold each stage.
  [[nodiscard]] std::vector<std::uint32_t> holders(bool staying_only) const;
  [[nodiscard]] bool can_hold_every_stage(const std::vector<WorkerId>& members) const;
  /// Sends all members, which wait at a barrier, back to the last checkpoint.
  void disband();
  void handle(const Divided& divided);
  bool assign_stages(const Cursor& cursor, const std::vector<WorkerId>& members);
  /// The stage for each joiner. Without any, perhaps a member that should change its stage.
  [[nodiscard]] std::map<WorkerId, std::uint32_t> places_for(
      const std::vector<WorkerId>& joiners) const;
  void begin_pipeline_round(const std::vector<WorkerId>& members);
  void restart_pass();

  void handle(WorkerId worker, const Failed& failed);
  void fail_engine(WorkerId worker, const Failed& failed);
  void refuse(WorkerId worker, const std::string& mismatch);
  /// Refuses a newcomer, and fails the job for a worker that has already trained in it.
  void disagree(WorkerId worker, const std::string& mismatch);
  void finish_script(WorkerId worker, bool led);
  void dismiss(WorkerId worker);
  void lose(WorkerId worker, std::string_view cause, const std::string& message, bool by_signal);
  void remove(const std::vector<WorkerId>& workers);
  void roll_back();
  void log_rollback(std::uint64_t step, std::uint64_t from_step);
  void conclude_if_over();

  void seat_host(const HostEntry& host);
  void remove_host(HostId host, const std::string& message);
  void release_idle_hosts();
  void handle(WorkerId worker, const ExchangeFailed& failure);

  /// Returns whether the message was meant for an earlier coordinator. That ends with the worker's
  /// answer to its Recall, which this records.
  bool is_stale(WorkerId worker, const ToCoordinator& message);
  /// Returns false while the recalled workers that have the state have yet to answer.
  bool judge_reports();
  void adopt_furthest(const std::vector<WorkerId>& reporters);

  void start_monitor();
  void hear_monitor(WorkerId monitor, const ToCoordinator& message);
  void release_monitor();
  void lose_monitor(WorkerId monitor, const std::string& message);

  RunSettings settings_;
  Effects effects_;
  Ledger ledger_;
  Roster roster_;
  Balancer balancer_;
  Tickets tickets_;
  Barrier barrier_;
  std::unique_ptr<Round> round_;
  Request pass_;                         // Of the latest round.
  std::optional<std::uint32_t> stages_;  // Of the open call, once a worker has said.
  std::optional<Split> split_;           // Likewise.
  std::optional<Split> logged_split_;
  std::size_t yet_to_arrive_ = 0;  // At most as many as there are. It only saves work.
  std::uint64_t hosts_seen_ = 0;

  bool resuming_;                   // From a checkpoint, and no worker has arrived yet.
  bool first_state_shared_ = true;  // All members began this Job with one worker's state.
  bool halting_ = false;            // A worker has asked to end this call.
  bool paused_ = false;             // For lack of workers.
  bool owes_rollback_ = false;      // It has taken over, and no state may have survived.
  std::optional<std::string> stopping_;
  bool leader_finished_ = false;
  bool concluded_ = false;

  Cursor cursor_;  // The next step to commit.
  Metrics metrics_;
  json::value loss_;
  std::optional<std::string> hindrance_;  // Of the last UpdatePath.
  Millis gathering_for_{0};
  Millis since_checkpoint_{0};
  std::uint32_t saves_running_ = 0;

  Position furthest_{0, 0};
  bool replaying_ = false;
  bool handed_off_ = false;           // The last member saved the state as it went.
  std::uint32_t setbacks_ = 0;        // Members lost since `furthest_` last rose.
  std::uint32_t monitor_losses_ = 0;  // Since the last commit.
  bool monitor_waits_ = false;
  std::string last_trouble_;
  std::set<std::tuple<Position, Purpose, std::uint32_t>> failed_engines_;
};

}  // namespace ripstop
