// A simulated job: it runs the real Coordinator and real Workers, and carries out Effects as the
// chair does. Which hosts go on after a cut is given, not voted on.
#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <tuple>
#include <vector>

#include "coordinator/coordinator.h"
#include "simulation_checker.h"
#include "simulation_scheduler.h"
#include "simulation_script.h"

namespace ripstop::simulation {

using Bytes = std::vector<std::byte>;
using Copies = std::map<BufferId, std::shared_ptr<Bytes>>;

/// The newest whole checkpoint.
struct Disk {
  std::string manifest;
  std::map<CheckpointNumber, std::shared_ptr<Bytes>> files;
};

/// As a Replica.
struct Knowledge {
  std::uint64_t changes = 0;
  Manifest ledger;
  Disk saved;
  WorkerId last_worker = 0;
  std::uint64_t next_step = 0;
  StepKey last_step{0, 0};
};

/// All that outlasts one run of a job.
struct World {
  World(std::uint64_t seed, Tally& tally, bool traces);

  /// Adds a line to the transcript.
  void note(const std::string& line);

  Dice dice;
  Script script;
  bool networked;
  Tally& tally;
  Checker checker;
  Disk disk;
  std::uint32_t faults_left;
  std::uint32_t points_per_fault;
  /// The calls and engines that have thrown, and so will not again.
  std::set<std::pair<std::uint32_t, std::uint32_t>> thrown;
  bool traces;                   ///< Whether to print the transcript.
  std::uint64_t transcript = 0;  ///< Its digest.
};

class Host;
class Process;

/// One run of the job, from what is on the disk.
class Run {
 public:
  explicit Run(World& world);
  ~Run();

  /// Returns none if the power fails. Throws Violation.
  std::optional<Outcome> run();

 private:
  friend class Host;
  friend class Process;

  void carry_out(const Send& send);
  void carry_out(const Spawn& spawn);
  void carry_out(const Kill& kill);
  void carry_out(const Save& save);
  void carry_out(const Note& note);
  void carry_out(const Release& release);
  void carry_out(const Sweep& sweep);
  void carry_out(const Event& event);
  void carry_out(const Conclude& conclusion);
  void publish();
  void tick();
  /// On a host. A job with one host must have enough for its stages.
  [[nodiscard]] std::uint32_t fewest_workers() const;
  Host& add_host();
  HostEntry entry_of(Host& host);
  [[nodiscard]] Process& process(WorkerId worker) const;
  [[nodiscard]] std::vector<Host*> linked_hosts() const;
  [[nodiscard]] Millis latency();
  [[nodiscard]] Millis network_latency(HostId host);

  /// Says whether the next fault is due. Processes ask at each send, receive and piece of work.
  bool fault_due(std::uint32_t likelihood);
  void disturb();
  void count(const std::string& fault);
  void lose(Host& host, bool dies);
  void admit(Host& host);
  /// The linked host that knows most takes over.
  void elect();

  World& world_;
  Dice& dice_;
  RunSettings settings_;
  Scheduler scheduler_;
  std::optional<Coordinator> coordinator_;
  HostId chair_ = 1;
  std::uint32_t term_ = 0;
  Knowledge known_;
  Copies uploads_;
  std::map<WorkerId, Host*> homes_;
  /// What the transport has in flight, by party, sender and receiver.
  std::map<std::tuple<std::uint64_t, std::uint32_t, std::uint32_t>, std::deque<Bytes>> parcels_;
  Millis disk_idle_at_{0};
  Millis last_fault_at_{0};
  std::uint32_t points_since_fault_ = UINT16_MAX;
  bool congested_;
  bool powered_ = true;
  std::optional<Outcome> outcome_;
  std::map<HostId, std::unique_ptr<Host>> hosts_;
};

}  // namespace ripstop::simulation
