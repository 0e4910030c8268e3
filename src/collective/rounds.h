// The shared memory of a group, and the rounds in which its ranks take turns with it.
//
// In a round, each rank fills its own bank, meets the others, and then reads their banks. Every
// rank has two banks and alternates between them. So one meeting a round is enough: whoever has
// come to a meeting has finished reading the banks of the round before, which are filled next.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>
#include <string_view>

#include "base/fd.h"
#include "collective/mesh.h"

namespace ripstop {

inline constexpr std::size_t kPageBytes = 4096;

/// For one thread at a time, except for `fail` and `throw_if_failed`.
class Rounds {
 public:
  /// All ranks make theirs together. `check` runs now and then in waits, and may throw.
  Rounds(Mesh& mesh, std::size_t bank_bytes, Seconds timeout, std::function<void()> check);

  /// The bank to fill before the next meeting.
  [[nodiscard]] std::byte* outgoing() const { return bank(mesh_.rank(), round_ + 1); }
  /// What `rank` brought to the last meeting. It holds until this rank's next one.
  [[nodiscard]] const std::byte* incoming(std::size_t rank) const { return bank(rank, round_); }

  /// Waits for all ranks: spins briefly, then sleeps. If that fails, it fails for the whole group.
  void meet(std::string_view call, Seconds timeout);

  /// Ends the present and all later waits of every rank. The first reason given is the one kept.
  void fail(std::string_view reason);
  void throw_if_failed() const;

 private:
  struct Failure;
  struct Progress;

  [[nodiscard]] Failure& failure() const;
  [[nodiscard]] Progress& progress(std::size_t rank) const;
  [[nodiscard]] std::byte* bank(std::size_t rank, std::uint32_t round) const;
  [[nodiscard]] bool arrived(std::size_t rank) const;
  [[nodiscard]] bool spin_for(std::size_t rank) const;
  void sleep_for_all(std::string_view call, Seconds timeout);

  Mesh& mesh_;
  std::size_t bank_bytes_;
  std::function<void()> check_;
  Mapping memory_;
  std::uint32_t round_ = 0;  ///< Wraps around.
  std::atomic<bool> failed_here_ = false;
};

}  // namespace ripstop
