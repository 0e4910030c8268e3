#pragma once

#include <map>
#include <set>
#include <vector>

#include "coordinator/roster.h"
#include "launch/supervisor.h"

namespace ripstop::launch {

/// Workers that come and go, and are ranked anew in each generation.
///
/// The roster says whom to start and whom to send away. A seat is a member while it belongs to the
/// present generation, and has joined once it holds the state. Members train on while a newcomer
/// starts, and hear of it only when it waits at the rendezvous.
class ElasticSupervisor : public Supervisor {
 public:
  ElasticSupervisor(const Policy& policy, Hooks hooks) : Supervisor(policy, std::move(hooks)) {}

  void offer(const Slots& slots) override { offered_ = slots; }

 private:
  /// A wait for enough workers, which have either been started or have no slots.
  struct Pause {
    bool on_their_way = false;
    Millis length{0};
  };

  std::string admit(LinkId link, const Enlist& node) override;
  void node_lost(LinkId link) override { roster_.hosts().erase(link); }
  void finished(WorkerId worker) override;
  void failed(WorkerId worker, const Failure& failure) override;
  void synced(WorkerId worker) override;
  void review(Millis elapsed) override;

  void forget(WorkerId worker);
  void allot();
  void staff();
  void take_slot(WorkerId worker);
  void evict(Millis elapsed);
  void send_away();
  void await_workers(std::size_t present, Millis elapsed);
  void seat(std::vector<WorkerId> workers);
  [[nodiscard]] std::vector<Place> rank(std::vector<WorkerId>& workers);
  [[nodiscard]] std::size_t count(bool (*matches)(const Seat&)) const;

  Effects effects_;
  Roster roster_{effects_, 0};
  Slots offered_;
  /// A worker's local rank never changes, since it has chosen its GPU by that.
  std::map<WorkerId, std::uint32_t> slots_;
  std::uint32_t generations_ = 0;
  bool begun_ = false;
  bool had_state_ = false;
  bool announced_ = false;          ///< This generation knows that the roster has changed.
  bool finishing_ = false;          ///< A worker has come to the script's end.
  std::optional<int> unrecovered_;  ///< The status of a failure that no generation has followed.
  std::optional<Pause> pause_;
  Millis lagging_for_{0};  ///< Since the first member came to meet again.
  std::set<std::string> tracebacks_;
};

}  // namespace ripstop::launch
