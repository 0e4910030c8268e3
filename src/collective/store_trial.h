// Finds out how a rank had best write to its bank.
//
// Between cores that share a cache, ordinary stores are fastest. Between those that do not, as in
// other chiplets or sockets, it is over twice as fast to go through memory. A virtual machine does
// not show which holds, and its cores move, so both ways are tried again and again.
#pragma once

#include <array>
#include <chrono>
#include <cstddef>
#include <cstdint>

namespace ripstop {

/// All ranks of a group count the same chunks, so they try the same way at the same time.
class StoreTrial {
 public:
  /// Whether the present chunk should bypass the cache.
  [[nodiscard]] bool streams() const;

  /// Ends the chunk, in which this rank took so long to read and write `bytes` of the banks.
  void record(std::size_t bytes, std::chrono::duration<double> time);

 private:
  std::uint32_t chunk_ = 0;  ///< Since the last trial began.
  /// Bytes a second in that trial, by `streams`. The best counts, since a chunk may be interrupted.
  std::array<double, 2> speeds_{};
};

}  // namespace ripstop
