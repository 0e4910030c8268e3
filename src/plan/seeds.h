#pragma once

#include <cstdint>

#include "base/hash.h"

namespace ripstop {

/// What a seed is for. The numbers decide every job's result, so they can never change.
enum class SeedUse : std::uint8_t {
  kOrder = 0,            ///< Of (epoch).
  kLoad = 1,             ///< Of (step, engine).
  kCompute = 2,          ///< Of (step, engine).
  kBeforeBatches = 3,    ///< Of (step).
  kUpdate = 4,           ///< Of (step).
  kAfterCall = 5,        ///< Of (step).
  kEvaluateLoad = 6,     ///< Of (step, batch).
  kEvaluateCompute = 7,  ///< Of (step, batch).
  kShard = 8,            ///< Of (epoch, shard).
  kNodeChoice = 9,       ///< Of (round, node).
  kNodeTraining = 10,    ///< Of (round, node).
  kHeldOut = 11,         ///< Of (0, node).
};

constexpr std::uint64_t derive_seed(std::uint64_t job_seed, SeedUse use, std::uint64_t major,
                                    std::uint64_t minor = 0) {
  return mix(mix(mix(mix(job_seed) ^ static_cast<std::uint64_t>(use)) ^ major) ^ minor);
}

}  // namespace ripstop
