#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>

namespace ripstop {

using Millis = std::chrono::milliseconds;

/// On one host.
inline constexpr std::uint32_t kMaxWorkers = 1024;

/// What holds for all hosts of a job. The one that starts the job decides.
struct Rules {
  std::optional<Millis> evict_after = Millis(5'000);
  std::optional<Millis> step_timeout;  ///< For one micro-batch or one update.
  Millis checkpoint_interval{300'000};
  std::uint32_t min_workers = 1;
  /// How long the first worker that is ready waits for the others when nobody is training.
  Millis gather_for{10'000};

  bool operator==(const Rules&) const = default;
};

/// How a host finds the others. With neither `listen` nor `join`, it opens no network socket.
struct NetworkSettings {
  std::string listen;     ///< HOST:PORT
  std::string join;       ///< HOST:PORT, or several with commas.
  std::string interface;  ///< A name or an address; default: that of the route to the others.
  std::string token;
  std::string name;  ///< Of this host, in messages; default: the machine's.
  Millis join_timeout{10'000};
  /// The first host waits up to `join_timeout` for this many, itself included, before it begins.
  std::uint32_t hosts = 1;

  [[nodiscard]] bool wanted() const { return !listen.empty() || !join.empty(); }
};

/// What the person who starts a run chooses.
struct RunSettings {
  std::filesystem::path directory;
  std::uint32_t workers = 1;
  std::optional<std::uint64_t> seed;     ///< Default: the stored one, else 0.
  std::optional<std::uint32_t> threads;  ///< Default: the stored ones, else by cores and engines.
  std::size_t keep_checkpoints = 3;
  Rules rules;
  NetworkSettings network;
  /// A host's only worker is the calling process, so nothing is replaced or retried.
  bool standalone = false;
};

}  // namespace ripstop
