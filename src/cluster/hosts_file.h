// A run folder's hosts.json, by which a host that comes back finds the job again.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "cluster/charter.h"

namespace ripstop {

inline constexpr std::string_view kHostsFileName = "hosts.json";

struct HostsFile {
  std::string job;
  HostId writer = 0;  ///< The host that holds the folder.
  std::vector<Card> hosts;
};

std::string write_hosts_file(const HostsFile& content);

/// Empty if the file is missing or damaged, since it is only a hint.
HostsFile read_hosts_file(const std::filesystem::path& directory);

}  // namespace ripstop
