// A simulated machine: it runs the real Coordinator and real Workers, and carries out Effects as
// the server and the agent do.
#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "coordinator/coordinator.h"
#include "simulation_checker.h"
#include "simulation_scheduler.h"
#include "simulation_script.h"

namespace ripstop::simulation {

using Bytes = std::vector<std::byte>;

/// The newest whole checkpoint.
struct Disk {
  std::string manifest;
  std::map<CheckpointNumber, Bytes> files;
};

/// All that outlasts one run of a job.
struct World {
  World(std::uint64_t seed, Tally& tally, bool traces);

  /// Adds a line to the transcript.
  void note(const std::string& line);

  Dice dice;
  Script script;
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

class Process;

/// One run of the job, from what is on the disk.
class Host {
 public:
  explicit Host(World& world);
  ~Host();

  /// Returns none if the power fails. Throws Violation.
  std::optional<Outcome> run();

 private:
  friend class Process;

  /// A buffer that its owner has shared, as the server knows it.
  struct Shared {
    std::shared_ptr<Bytes> bytes;
    bool dropped = false;
  };

  void carry_out(const Send& send);
  void carry_out(const Spawn& spawn);
  void carry_out(const Kill& kill);
  void carry_out(const Save& save);
  void carry_out(const Sweep& sweep);
  void carry_out(const Event& event);
  void carry_out(const Conclude& conclusion);
  void receive(WorkerId worker, const ToCoordinator& message, std::shared_ptr<Bytes> attached);
  [[nodiscard]] std::shared_ptr<Bytes> find(BufferId id) const;
  void tick();

  /// Says whether the next fault is due. Processes ask at each send, receive and piece of work.
  bool fault_due(std::uint32_t likelihood);
  /// A fault that comes from outside the processes.
  void disturb();
  void count(const std::string& fault);
  [[nodiscard]] Millis latency();

  World& world_;
  Dice& dice_;
  RunSettings settings_;
  Scheduler scheduler_;
  std::optional<Coordinator> coordinator_;
  std::map<BufferId, Shared> buffers_;
  Disk unwritten_;  // The newest checkpoint, on the disk or not.
  Millis disk_idle_at_{0};
  Millis last_fault_at_{0};
  std::uint32_t points_since_fault_ = UINT16_MAX;
  bool congested_;
  bool powered_ = true;
  std::optional<Outcome> outcome_;
  std::map<WorkerId, std::unique_ptr<Process>> processes_;
};

}  // namespace ripstop::simulation
