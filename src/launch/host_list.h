// Host lists as Horovod, Open MPI and MPICH write them.
#pragma once

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

namespace ripstop::launch {

inline constexpr std::uint32_t kMostSlots = 4096;

/// Each is a host's name, an alias of ssh's or an address, perhaps after `user@`; and its slots.
using HostList = std::vector<std::pair<std::string, std::uint64_t>>;

/// Each of `entries` is its place, for errors, and a text such as `a slots=4`, `a:4` or `a`. A host
/// that is named again adds slots. Throws UsageError.
HostList parse_hosts(const std::vector<std::pair<std::string, std::string>>& entries,
                     std::uint32_t default_slots);

}  // namespace ripstop::launch
