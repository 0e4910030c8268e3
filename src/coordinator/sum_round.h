#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <vector>

#include "coordinator/effects.h"
#include "coordinator/round.h"

namespace ripstop {

/// A round that sums over the engines: who owes which subtrees, and which are in.
///
/// A site is the workers that can read each other's sums: a host, or one worker if the sums are on
/// its device. A piece lasts as long as its site, so only lost or unfinished subtrees are planned
/// again. Several sites need an exchange, for which each has one courier.
class SumRound : public Round {
 public:
  /// `members` has each host's together, and `counts` their numbers of engines. Their couriers are
  /// that `group` of `tickets`.
  SumRound(Request request, std::vector<Member> members, std::span<const std::uint32_t> counts,
           Tickets& tickets, Effects& effects, std::uint32_t group = 0);

  [[nodiscard]] bool owes(WorkerId worker) const override;

  void receive(WorkerId worker, const Computed& computed) override;
  void receive(WorkerId worker, const Reduced& reduced) override;
  void receive(WorkerId worker, const Exchanged& exchanged) override;
  void receive(const Post& post) override;
  bool retry(const ExchangeFailed& failure) override;
  void tick(Millis elapsed) override { pause_ -= std::min(pause_, elapsed); }
  /// Gives what `workers` still owed, and what is lost with them, to the others.
  void lose(std::span<const WorkerId> workers) override;
  [[nodiscard]] bool broken() const override { return false; }

  std::optional<Commit> advance() override;
  void deliver(Commit result) override;
  [[nodiscard]] std::map<WorkerId, std::uint32_t> engines_by_worker() const override;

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

  /// Whether some courier has yet to report.
  [[nodiscard]] bool exchanging() const { return !travelling_.empty(); }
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
  std::uint32_t group_;
  std::map<WorkerId, std::pair<Site, std::vector<EngineRange>>> owed_;
  std::map<std::uint32_t, Done> done_;  // By first engine.
  std::uint32_t missing_engines_;
  std::vector<Slice> slices_;

  Ticket party_ = 0;  // Of the exchange, unless that was broken off.
  std::map<WorkerId, Site> travelling_;
  std::map<Site, std::vector<Piece>> exchanged_;
  Millis pause_{0};
};

}  // namespace ripstop
