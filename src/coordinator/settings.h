#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <optional>

namespace ripstop {

using Millis = std::chrono::milliseconds;

inline constexpr std::uint32_t kMaxWorkers = 1024;

/// What the person who starts a run chooses.
struct RunSettings {
  std::filesystem::path directory;
  std::uint32_t workers = 1;
  std::optional<std::uint64_t> seed;     ///< Default: the stored one, else 0.
  std::optional<std::uint32_t> threads;  ///< Default: the stored ones, else by cores and engines.
  std::optional<Millis> evict_after = Millis(5'000);
  std::optional<Millis> step_timeout;  ///< For one micro-batch or one update.
  Millis checkpoint_interval{300'000};
  std::size_t keep_checkpoints = 3;
  /// How long the first worker that is ready waits for the others when nobody is training.
  Millis gather_for{10'000};
  /// The only worker is the calling process, so nothing is replaced or retried.
  bool standalone = false;
};

}  // namespace ripstop
