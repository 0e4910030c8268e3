#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <vector>

#include "coordinator/coordinator.h"

namespace ripstop {

/// What a host has seen of its workers, which is what a new coordinator must be told.
class Crew {
 public:
  void expect(WorkerId worker) { hands_[worker] = {.survivor = {.worker = worker}}; }
  /// Returns false if that worker is no longer wanted.
  bool started(WorkerId worker, int pid);
  void note(WorkerId worker, const ToCoordinator& message);
  void note(WorkerId worker, const ToWorker& message);
  /// The lowest that is free.
  std::uint32_t assign_slot(WorkerId worker);
  void forget(WorkerId worker) { hands_.erase(worker); }

  /// Forgets and returns the workers that await their Welcome, which no new coordinator sends.
  std::vector<WorkerId> abandon_newcomers();
  [[nodiscard]] std::vector<Survivor> survivors() const;
  /// Whether some worker is waiting for other hosts' tensors.
  [[nodiscard]] bool exchanging() const;

 private:
  struct Hand {
    Survivor survivor;
    std::optional<std::uint32_t> slot;
    bool welcomed = false;
    bool exchanging = false;
  };

  std::map<WorkerId, Hand> hands_;
};

}  // namespace ripstop
