// A simulated host: its processes, its buffers and its link to the coordinator, which can be cut.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "cluster/crew.h"
#include "cluster/protocol.h"
#include "simulation_run.h"

namespace ripstop::simulation {

class Process;

class Host {
 public:
  Host(Run& run, HostId id, std::uint32_t workers);
  ~Host();

  /// Opens a new link, and returns what the coordinator must be told.
  HostEntry connect(const Knowledge& known);
  /// What is on its way in either direction is lost.
  void disconnect();
  void die();
  void tick(Millis elapsed);

  // From the coordinator. Each arrives after the earlier ones.
  void deliver(const Send& send, const Copies& foreign);
  void spawn(WorkerId worker);
  void kill(const Kill& kill);
  void sweep();
  void learn(std::shared_ptr<const Knowledge> known);

  // From its processes.
  void receive(WorkerId worker, const ToCoordinator& message, std::shared_ptr<Bytes> attached);
  void exited(WorkerId worker, Exit exit);

  [[nodiscard]] std::shared_ptr<Bytes> find(BufferId buffer) const;

  const HostId id;
  std::uint32_t workers;
  bool alive = true;
  bool linked = false;
  bool leaving = false;
  std::shared_ptr<const Knowledge> known;
  std::map<WorkerId, std::unique_ptr<Process>> processes;

 private:
  struct Shared {
    std::shared_ptr<Bytes> bytes;
    bool dropped = false;
  };

  void carry(Millis& last_arrival, std::function<void()> arrival);
  void tell(std::function<void(Coordinator&)> input);

  Run& run_;
  Crew crew_;
  std::map<BufferId, Shared> buffers_;
  std::set<BufferId> offers_;
  std::set<WorkerId> doomed_;
  std::uint32_t links_ = 0;
  Millis last_up_{0};
  Millis last_down_{0};
};

}  // namespace ripstop::simulation
