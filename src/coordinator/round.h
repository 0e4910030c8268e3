#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <vector>

#include "coordinator/effects.h"
#include "coordinator/messages.h"
#include "coordinator/settings.h"

namespace ripstop {

struct Member {
  WorkerId worker = 0;
  HostId host = 0;
  std::optional<BufferId> offer;
};

/// What lasts from round to round.
struct Tickets {
  Ticket last = 0;
  Ticket party = 0;             ///< Of the latest exchange, unless that was broken off.
  std::vector<WorkerId> ranks;  ///< Its workers.
};

/// One pass over the engines, from plan to commit: who owes which subtrees, and which are in.
///
/// A site is the workers that can read each other's sums: a host, or one worker if the sums are on
/// its device. A piece lasts as long as its site, so only lost or unfinished subtrees are planned
/// again. Several sites need an exchange, for which each has one courier.
class Round {
 public:
  /// `members` has each host's together, and `counts` their numbers of engines.
  Round(Request request, std::vector<Member> members, std::span<const std::uint32_t> counts,
        Tickets& tickets, Effects& effects);

  [[nodiscard]] const Request& request() const { return request_; }
  [[nodiscard]] bool owes(WorkerId worker) const;
  [[nodiscard]] bool computing() const { return missing_engines_ > 0; }
  /// Whether some courier has yet to report.
  [[nodiscard]] bool exchanging() const { return !travelling_.empty(); }

  void receive(WorkerId worker, const Computed& computed);
  void receive(WorkerId worker, const Reduced& reduced);
  void receive(WorkerId worker, const Exchanged& exchanged);
  void receive(const Post& post);
  /// Breaks off the exchange, and tries again later. Returns false once that seems hopeless.
  bool retry(const ExchangeFailed& failure);
  void tick(Millis elapsed) { pause_ -= std::min(pause_, elapsed); }

  /// Gives what `workers` still owed, and what is lost with them, to the others. One must be left.
  void lose(std::span<const WorkerId> workers);

  /// Returns the whole batch's figures once every member can obtain the whole result.
  std::optional<Commit> advance();
  /// Sends `result` to the members, with the sums that each is to read.
  void deliver(Commit result);
  /// The engines that each worker has computed.
  [[nodiscard]] std::map<WorkerId, std::uint32_t> engines_by_worker() const;

 private:
  using Site = std::uint64_t;
  struct Done {
    WorkerId worker;
    Site site;
    Computed computed;
  };
  struct Slice {
    WorkerId worker;
    std::optional<BufferId> sum;
  };

  [[nodiscard]] Site site_of(const Member& member) const;
  [[nodiscard]] bool needs_exchange() const;
  [[nodiscard]] std::uint32_t engines_owed(WorkerId worker) const;
  [[nodiscard]] std::vector<Piece> pieces() const;
  void plan(WorkerId worker, EngineRange range);
  void plan_again(EngineRange subtree);
  void assign_slice(std::uint32_t slice, WorkerId worker);
  bool reduce();
  bool exchange();
  void begin_exchange();
  void break_off_exchange();

  Request request_;
  std::vector<Member> members_;
  Tickets& tickets_;
  Effects& effects_;
  std::map<WorkerId, std::pair<Site, std::vector<EngineRange>>> owed_;
  std::map<std::uint32_t, Done> done_;  // By first engine.
  std::uint32_t missing_engines_;
  std::vector<Slice> slices_;

  std::map<WorkerId, Site> travelling_;
  std::map<Site, std::vector<Piece>> exchanged_;
  std::uint32_t failures_ = 0;
  Millis pause_{0};
};

}  // namespace ripstop
