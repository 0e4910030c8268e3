// How the ranks of a process set find each other.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "base/fd.h"
#include "collective/mesh.h"
#include "net/address.h"

namespace ripstop::named {

/// What must be the same on all ranks. Those of the first rank count.
struct Tuning {
  std::size_t fusion_bytes = 64 << 20;  ///< The most that is packed into one transfer.
  std::size_t cache_slots = 4096;
};

/// What a rank must tell the others.
struct Card {
  int rank = 0;      ///< In the whole job.
  std::string host;  ///< Equal for ranks that can share memory.
  std::string group_address;
  std::string forum_address;
  Address address;  ///< For the ranks of other hosts, who must show the token.
  std::uint64_t token = 0;
  Tuning tuning;
};

/// The sockets at which a rank awaits the others, until its process set has formed.
struct Entrance {
  /// With an `ip`, it also listens there for the ranks of other hosts.
  Entrance(int rank, std::string host, const std::optional<std::string>& ip, Tuning tuning = {});

  Doorway group;
  Doorway forum;
  Fd listener;
  Card card;
};

/// The members of a process set, as one of them sees them.
struct Members {
  /// `all` are the cards of the members, in the same order on each. One is the entrance's.
  Members(const Entrance& entrance, std::vector<Card> all);

  [[nodiscard]] std::size_t size() const { return cards.size(); }
  [[nodiscard]] bool is_near(std::size_t rank) const { return cards[rank].host == cards[own].host; }
  /// The ranks of this host, for a Mesh at one of their addresses.
  [[nodiscard]] std::vector<GroupMember> near_at(std::string Card::* address) const;

  std::vector<Card> cards;
  std::vector<int> names;  ///< The rank of each in the whole job.
  std::size_t own = 0;
  std::vector<std::size_t> near;  ///< The ranks of this host.
  std::size_t own_near = 0;       ///< This rank's place among those.
};

}  // namespace ripstop::named
