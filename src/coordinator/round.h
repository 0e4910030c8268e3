#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <vector>

#include "coordinator/messages.h"
#include "coordinator/settings.h"

namespace ripstop {

struct Member {
  WorkerId worker = 0;
  HostId host = 0;
  std::optional<BufferId> offer;
};

/// Workers that have connections to each other, which later rounds use again.
struct Assembly {
  Ticket party = 0;
  std::vector<WorkerId> ranks;
};

/// What lasts from round to round.
struct Tickets {
  /// All members of a split call. Each other group is the couriers of the stage of that number.
  static constexpr std::uint32_t kRoute = UINT32_MAX;

  /// The number of that group's party, which is new unless it has had these ranks before.
  Ticket convene(std::uint32_t group, const std::vector<WorkerId>& ranks) {
    if (groups[group].ranks == ranks) return groups[group].party;
    // A courier has one connection, so joining this party breaks up its last.
    std::erase_if(groups, [&](const auto& item) {
      const std::vector<WorkerId>& theirs = item.second.ranks;
      return group != kRoute && item.first != kRoute &&
             std::ranges::find_first_of(theirs, ranks) != theirs.end();
    });
    return (groups[group] = {++last, ranks}).party;
  }

  /// A party has failed. Returns how long to wait before the next try, unless that seems hopeless.
  std::optional<Millis> count_failure() {
    constexpr std::uint32_t kMostInARow = 4;
    // Mostly a peer has died, and word of that is on its way.
    const Millis pause = Millis(200) * (1 << failures);
    return ++failures < kMostInARow ? std::optional(pause) : std::nullopt;
  }

  Ticket last = 0;
  std::map<std::uint32_t, Assembly> groups;  ///< Without those that were broken off.
  std::uint32_t failures = 0;                ///< Since the last commit or loss.
};

/// One pass, from plan to commit.
class Round {
 public:
  virtual ~Round() = default;

  /// Whether it has work to do, rather than waiting for the others.
  [[nodiscard]] virtual bool owes(WorkerId worker) const = 0;

  virtual void receive(WorkerId worker, const Computed& computed) = 0;
  virtual void receive(WorkerId worker, const Reduced& reduced) = 0;
  virtual void receive(WorkerId worker, const Exchanged& exchanged) = 0;
  virtual void receive(const Post& post) = 0;
  /// Breaks off an exchange, and tries again later. Returns false once that seems hopeless.
  virtual bool retry(const ExchangeFailed& failure) = 0;
  virtual void tick(Millis elapsed) = 0;
  /// One member must be left.
  virtual void lose(std::span<const WorkerId> workers) = 0;
  /// Whether it cannot end, so that the pass must begin again.
  [[nodiscard]] virtual bool broken() const = 0;

  /// Returns the whole batch's figures once every member can obtain its result.
  virtual std::optional<Commit> advance() = 0;
  /// Sends `result` to the members, with the sums that each is to read.
  virtual void deliver(Commit result) = 0;
  /// The engines that each worker has computed.
  [[nodiscard]] virtual std::map<WorkerId, std::uint32_t> engines_by_worker() const = 0;
};

}  // namespace ripstop
