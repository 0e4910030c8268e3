// Which hosts make up a job, and whether some of them may go on without the rest.
#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "collective/buffer.h"
#include "coordinator/settings.h"
#include "net/address.h"

namespace ripstop {

struct Card {
  HostId id = 0;
  std::string name;
  Address address;          ///< Where its agent listens.
  bool everywhere = false;  ///< It listens on all interfaces, and its address may yet improve.

  [[nodiscard]] std::string label() const { return name + " (" + address.text() + ")"; }
};

/// The hosts of a roster, in the order in which they came.
struct Roll {
  std::vector<Card> hosts;
  HostId chair = 0;  ///< The coordinator's host.

  [[nodiscard]] const Card* find(HostId host) const;
  void remove(HostId host);
  /// Whether `present` are a majority of those that are not `dead`, or half with the chair.
  [[nodiscard]] bool has_quorum(const std::set<HostId>& present,
                                const std::set<HostId>& dead) const;
};

struct Charter {
  std::uint64_t launch = 0;  ///< Random, and new at each resume. 0 outside a job.
  Roll roll;
  /// The last roll that all hosts have confirmed, if that is not `roll`. Some may still go by it.
  /// Without it, a chair that is cut off could drop the others one by one, and keep its quorum.
  std::optional<Roll> earlier;
  std::vector<double> takeovers;  ///< The time of the last event before each.
  Rules rules;
  std::optional<std::string> stopping;

  [[nodiscard]] std::uint32_t term() const { return static_cast<std::uint32_t>(takeovers.size()); }
  /// Those of both rolls, some perhaps twice.
  [[nodiscard]] std::vector<Card> all_hosts() const;
  [[nodiscard]] bool has_quorum(const std::set<HostId>& present,
                                const std::set<HostId>& dead = {}) const;
  /// After this long without a word, a host is out of reach.
  [[nodiscard]] Millis patience() const { return rules.evict_after.value_or(Millis(30'000)); }
};

}  // namespace ripstop
