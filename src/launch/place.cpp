#include "launch/place.h"

#include <map>

namespace ripstop::launch {

std::vector<Place> places_on(std::span<const std::string> hosts,
                             std::span<const std::uint32_t> slots) {
  std::map<std::string, std::uint32_t> host_ranks;
  std::map<std::uint32_t, std::uint32_t> local_sizes;  // By host rank.
  std::map<std::uint32_t, std::uint32_t> cross_sizes;  // By local rank.
  std::vector<Place> places;
  for (const std::string& host : hosts) {
    Place place{.rank = static_cast<std::uint32_t>(places.size())};
    place.host_rank = host_ranks.try_emplace(host, host_ranks.size()).first->second;
    place.local_rank = local_sizes[place.host_rank]++;
    if (!slots.empty()) place.local_rank = slots[place.rank];
    place.cross_rank = cross_sizes[place.local_rank]++;
    places.push_back(place);
  }
  for (Place& place : places) {
    place.size = static_cast<std::uint32_t>(places.size());
    place.local_size = local_sizes[place.host_rank];
    place.cross_size = cross_sizes[place.local_rank];
    place.hosts = static_cast<std::uint32_t>(host_ranks.size());
  }
  return places;
}

}  // namespace ripstop::launch
