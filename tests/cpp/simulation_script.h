// The training scripts that simulated workers run, and what they must compute.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "ripstop/job.h"
#include "simulation_scheduler.h"

namespace ripstop::simulation {

inline constexpr std::uint32_t kMostStages = 3;

/// One call to `steps` or `evaluate`.
struct Call {
  enum class Ending : std::uint8_t { kEpochs, kStop, kBreakAfterUpdate, kBreakBeforeBatches };

  std::uint32_t job = 0;
  bool trains = true;
  bool gathers = false;              ///< In its evaluations.
  StepsOptions training;             ///< If it trains.
  DataOptions evaluation;            ///< For itself, or for those within its steps.
  std::uint32_t evaluate_every = 0;  ///< In steps; 0 for never.
  std::uint32_t repeat_every = 0;    ///< How often a step takes a second gradient.
  Ending ending = Ending::kEpochs;
  std::uint32_t last_step = 0;  ///< Where an early ending comes, counted within the call.
  bool fuses = false;           ///< Each gradient also goes into a fused update.
};

struct Script {
  std::vector<JobOptions> jobs;
  std::vector<Call> calls;

  static Script random(Dice& dice);
  [[nodiscard]] bool splits() const;
};

/// A call's number and a step's index.
using StepKey = std::pair<std::uint32_t, std::uint64_t>;

struct Expectation {
  std::map<StepKey, double> losses;
  /// A digest of every model and of every call's result, when the script ends.
  std::uint64_t digest = 0;
};

/// Works the script out in plain loops, with no Job, coordinator or kernel.
Expectation reference(const Script& script);

/// The world around a running script. Each method takes time, in which anything may happen.
class Surroundings {
 public:
  virtual ~Surroundings() = default;

  /// Code outside the inner loop.
  virtual void work() = 0;
  /// A micro-batch, which may throw.
  virtual void compute(std::uint32_t call, std::uint32_t engine) = 0;
  /// The script's last lines, with the digest that `Expectation` predicts.
  virtual void end(std::uint64_t digest, bool as_leader) = 0;
};

/// Runs the script on a worker, up to and including `finish` or `fail`. Throws Dismissed and
/// JobFailed.
void run(const Script& script, Worker& worker, Surroundings& surroundings);

}  // namespace ripstop::simulation
