// Which worker computes which engines. No result depends on it.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace ripstop {

/// The engines [begin, end).
struct EngineRange {
  std::uint32_t begin = 0;
  std::uint32_t end = 0;

  [[nodiscard]] std::uint32_t size() const { return end - begin; }
  [[nodiscard]] bool empty() const { return begin == end; }
  bool operator==(const EngineRange&) const = default;
};

/// The part of `range` that falls to `rank` of `workers`. Parts are contiguous and differ by at
/// most one engine; the longer ones come first, and those of spares are empty.
EngineRange share_of(EngineRange range, std::uint32_t rank, std::uint32_t workers);

/// How many of `engines` each worker takes so that the last is done soonest, if one engine takes it
/// `engine_s`.
std::vector<std::uint32_t> counts_by_speed(std::uint32_t engines, std::span<const double> engine_s);

/// Cuts `range` into the fewest whole subtrees of the fixed tree over `engines`.
std::vector<EngineRange> subtrees_of(EngineRange range, std::uint32_t engines);

}  // namespace ripstop
