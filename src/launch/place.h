#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

namespace ripstop::launch {

/// Where a rank stands in the job, on its host, and among the ranks that have its local rank.
struct Place {
  std::uint32_t rank = 0;
  std::uint32_t size = 1;
  std::uint32_t local_rank = 0;
  std::uint32_t local_size = 1;
  std::uint32_t cross_rank = 0;
  std::uint32_t cross_size = 1;
  std::uint32_t host_rank = 0;
  std::uint32_t hosts = 1;
};

/// The places of all ranks, given the host of each. Without `slots`, which are the local ranks,
/// each host's ranks are counted.
std::vector<Place> places_on(std::span<const std::string> hosts,
                             std::span<const std::uint32_t> slots = {});

}  // namespace ripstop::launch
