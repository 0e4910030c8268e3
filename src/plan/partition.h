// Where to cut a model.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "ripstop/pipeline.h"

namespace ripstop {

/// The part of a model from one module's call to the next, as measured on one micro-batch.
struct Layer {
  std::string name;
  bool can_begin_stage = true;
  double time_s = 0;  ///< Forward and backward.
  std::uint64_t parameters = 0;
  std::uint64_t trained_bytes = 0;  ///< Of weights that get gradients.
  std::uint64_t fixed_bytes = 0;    ///< Of other weights, and buffers.
  std::uint64_t activation_bytes = 0;
};

enum class Balance : std::uint8_t { kTime, kMemory };

struct PartitionGoal {
  std::uint32_t stages = 2;
  std::uint32_t engines = 8;
  Schedule schedule = Schedule::kOneForwardOneBackward;
  bool recompute = false;
  Balance balance = Balance::kTime;
  /// Of one worker. If no cut that is balanced by time fits, memory decides.
  std::optional<std::uint64_t> capacity_bytes;
};

/// Those of `cuts` among which measurements may choose without changing a bit. A tied weight's
/// gradient rounds differently if a cut parts its users, so all of the result part them, or none
/// does. `tied` has the layers that use each such weight. All are in ascending order.
std::vector<std::size_t> steady_cuts(std::vector<std::size_t> cuts,
                                     const std::vector<std::vector<std::size_t>>& tied);

/// The first layer of each stage, such that the slowest or the largest is as small as can be.
/// Throws UsageError if there are too few places to cut.
std::vector<std::size_t> partition(std::span<const Layer> layers, const PartitionGoal& goal);

std::vector<StageSummary> summarise(std::span<const Layer> layers,
                                    std::span<const std::size_t> firsts, const PartitionGoal& goal);

}  // namespace ripstop
