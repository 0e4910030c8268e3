// The invariants, checked against what the coordinator says and the workers compute.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <stdexcept>
#include <string>

#include "coordinator/effects.h"
#include "simulation_script.h"

namespace ripstop::simulation {

class Violation : public std::logic_error {
 public:
  using std::logic_error::logic_error;
};

/// How often each fault and each notable event has occurred.
using Tally = std::map<std::string, std::uint64_t>;

/// Watches one job through all of its runs. Every method may throw Violation.
class Checker {
 public:
  Checker(Expectation expected, Tally& tally, bool networked, bool splits)
      : expected_(std::move(expected)), tally_(tally), networked_(networked), splits_(splits) {}

  void begin_run(const Manifest& manifest);
  /// A new coordinator begins, which has heard of these things last. No worker may have.
  void take_over(const Manifest& ledger, StepKey last_step);
  void observe(const Effect& effect);
  /// A worker that is on the roster has run the script's last lines.
  void script_ended(std::uint64_t digest, bool as_leader);

  [[nodiscard]] std::optional<WorkerId> leader() const { return leader_; }
  [[nodiscard]] bool departed(WorkerId worker) const { return departed_.contains(worker); }

 private:
  void observe(const Event& event);
  void commit(const json::object& step);
  void lead(WorkerId worker, bool leads);
  void conclude(const Outcome& outcome);
  /// Allows the steps from `first` on to commit again. Returns how many that are.
  std::size_t rewind(StepKey first);

  Expectation expected_;
  Tally& tally_;
  bool networked_;
  bool splits_;
  std::set<StepKey> committed_;
  std::set<StepKey> ever_committed_;
  bool stopped_in_order_ = false;  // The last run ended by a stop, with the state at hand.

  // Of the present run.
  std::set<WorkerId> joined_;
  std::set<WorkerId> departed_;
  std::optional<WorkerId> leader_;
  bool saved_ = false;
  bool leader_ran_end_ = false;
  std::uint32_t workers_lost_ = 0;
};

}  // namespace ripstop::simulation
