// Which samples each engine of each step gets: a pure function of the seed and the epoch.
#pragma once

#include <cstdint>
#include <vector>

#include "plan/cursor.h"

namespace ripstop {

/// Where a seeded permutation of [0, size) sends `position`. It takes constant memory and time,
/// so no worker ever holds an epoch's order.
std::uint64_t permute(std::uint64_t position, std::uint64_t size, std::uint64_t seed);

/// Cuts an epoch into micro-batches and deals them to the engines of successive steps. Nothing is
/// padded: the last step may have fewer engines, and its last micro-batch fewer samples.
struct SampleOrder {
  std::uint64_t samples = 0;
  std::uint64_t batch_size = 1;
  std::uint32_t engines = 1;
  bool shuffle = false;
  bool drop_last = false;  ///< Leave out a short last step.
  std::uint64_t seed = 0;

  [[nodiscard]] std::uint64_t steps_per_epoch() const;
  [[nodiscard]] std::uint64_t samples_at(const Cursor& cursor) const;
  /// The number of engines that have samples.
  [[nodiscard]] std::uint32_t engines_at(const Cursor& cursor) const;
  [[nodiscard]] std::vector<std::uint64_t> batch(const Cursor& cursor, std::uint32_t engine) const;
  [[nodiscard]] Cursor after(const Cursor& cursor) const;
};

}  // namespace ripstop
