#include "plan/placement.h"

#include <algorithm>
#include <bit>
#include <functional>
#include <queue>
#include <utility>

namespace ripstop {

EngineRange share_of(EngineRange range, std::uint32_t rank, std::uint32_t workers) {
  const auto start = [&](std::uint32_t of) {
    return range.begin + (of * (range.size() / workers)) + std::min(of, range.size() % workers);
  };
  return {start(rank), start(rank + 1)};
}

std::vector<std::uint32_t> counts_by_speed(std::uint32_t engines,
                                           std::span<const double> engine_s) {
  using Offer = std::pair<double, std::size_t>;  // When a worker would be done with one more.
  std::priority_queue<Offer, std::vector<Offer>, std::greater<>> offers;
  for (std::size_t rank = 0; rank < engine_s.size(); ++rank) offers.emplace(engine_s[rank], rank);
  std::vector<std::uint32_t> counts(engine_s.size());
  for (std::uint32_t engine = 0; engine < engines; ++engine) {
    const auto [done_s, rank] = offers.top();
    offers.pop();
    ++counts[rank];
    offers.emplace(done_s + engine_s[rank], rank);
  }
  return counts;
}

std::vector<EngineRange> subtrees_of(EngineRange range, std::uint32_t engines) {
  std::vector<EngineRange> subtrees;
  for (std::uint32_t begin = range.begin; begin < range.end; begin = subtrees.back().end) {
    std::uint32_t width = std::bit_ceil(engines);
    while (begin % width != 0 || std::min(begin + width, engines) > range.end) width /= 2;
    subtrees.push_back({begin, std::min(begin + width, engines)});
  }
  return subtrees;
}

}  // namespace ripstop
