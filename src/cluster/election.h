// What a host without a chair should do, given what the others have answered. It does no I/O.
#pragma once

#include <optional>
#include <set>
#include <vector>

#include "cluster/protocol.h"
#include "cluster/survey.h"

namespace ripstop {

struct Choice {
  /// A chair that leads, or else the best of the hosts that seek one, unless that is this host.
  std::optional<Card> follow;
  bool stand = false;          ///< This host is that best one.
  bool led = false;            ///< Some host leads.
  bool job_is_alive = false;   ///< Some host of it has answered.
  bool overruled = false;      ///< On this host, or on one that seeks with it.
  std::set<HostId> dead;       ///< Nothing listens at their address, or something else does.
  std::vector<Address> leads;  ///< More to ask.
};

/// If `own` has a job, hosts of other jobs count for nothing. A `benched` host follows no chair
/// until it reaches all of that one's hosts.
Choice choose(const Standing& own, const Charter& charter, const Findings& findings, bool benched);

}  // namespace ripstop
