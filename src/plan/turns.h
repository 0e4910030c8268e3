// How fixed ranks take samples in turns, such that each has as many batches as the others.
#pragma once

#include <cstdint>
#include <optional>

namespace ripstop {

/// A rank with one batch fewer would leave the others waiting. So if the last step has too few
/// samples for all ranks, the step before it leaves it half of its own.
struct Turns {
  std::uint64_t samples = 0;
  std::uint64_t ranks = 1;       ///< At least 1.
  std::uint64_t batch_size = 1;  ///< At least 1.

  [[nodiscard]] bool is_ragged() const {
    const std::uint64_t rest = samples % (ranks * batch_size);
    return rest > 0 && rest < ranks;
  }

  /// The step that leaves half of its samples, if one must and can.
  [[nodiscard]] std::optional<std::uint64_t> short_step() const {
    const std::uint64_t full_steps = samples / (ranks * batch_size);
    if (!is_ragged() || full_steps == 0 || batch_size == 1) return std::nullopt;
    return full_steps - 1;
  }

  /// By one rank in the first `steps`, unless the samples end first.
  [[nodiscard]] std::uint64_t taken(std::uint64_t steps) const {
    const bool ends_short = steps > 0 && short_step() == steps - 1;
    return (steps * batch_size) - (ends_short ? batch_size / 2 : 0);
  }
};

}  // namespace ripstop
