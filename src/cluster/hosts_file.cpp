#include "cluster/hosts_file.h"

#include <fcntl.h>

#include "base/file_system.h"
#include "base/json.h"
#include "ripstop/errors.h"

namespace ripstop {

std::string write_hosts_file(const HostsFile& content) {
  json::array hosts;
  for (const Card& card : content.hosts) {
    hosts.emplace_back(json::object{{"id", card.id},
                                    {"host", card.name},
                                    {"ip", card.address.ip},
                                    {"port", card.address.port}});
  }
  return to_indented_text(json::object{{"version", 1},
                                       {"job", content.job},
                                       {"writer", content.writer},
                                       {"hosts", std::move(hosts)}});
}

HostsFile read_hosts_file(const std::filesystem::path& directory) {
  try {
    const Mapping file(open_file(directory / kHostsFileName, O_RDONLY), Mapping::Access::kRead);
    const json::value root = parse_object(text_of(file.bytes()));
    if (member(root, "version") != 1) return {};  // It is only a hint.
    HostsFile content{string_of(member(root, "job")), count_of(member(root, "writer"))};
    for (const json::value& host : array_of(member(root, "hosts"))) {
      const auto port = static_cast<std::uint16_t>(count_of(member(host, "port")));
      content.hosts.push_back({count_of(member(host, "id")),
                               string_of(member(host, "host")),
                               {string_of(member(host, "ip")), port}});
    }
    return content;
  } catch (const Error&) {
    return {};
  }
}

}  // namespace ripstop
