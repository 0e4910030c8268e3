#include "plan/placement.h"

#include <algorithm>
#include <bit>

namespace ripstop {

EngineRange share_of(EngineRange range, std::uint32_t rank, std::uint32_t workers) {
  const auto start = [&](std::uint32_t of) {
    return range.begin + (of * (range.size() / workers)) + std::min(of, range.size() % workers);
  };
  return {start(rank), start(rank + 1)};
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
