#pragma once

#include <deque>
#include <map>
#include <optional>
#include <set>
#include <vector>

#include "coordinator/sum_round.h"

namespace ripstop {

/// The workers that hold one stage, and what they have asked for.
struct Holders {
  Request request;
  std::vector<Member> members;
};

/// A pass through a split model. Each stage shares the engines among its holders and sums their
/// gradients by itself, and one Route tells all who hands which engine to whom.
///
/// A lost worker takes the activations of other workers' engines with it, so it breaks the round.
class PipelineRound : public Round {
 public:
  PipelineRound(std::vector<Holders> stages, Tickets& tickets, Effects& effects);

  [[nodiscard]] bool owes(WorkerId worker) const override { return travelling_.contains(worker); }

  void receive(WorkerId worker, const Computed& computed) override;
  void receive(WorkerId worker, const Reduced& reduced) override;
  void receive(WorkerId worker, const Exchanged& exchanged) override;
  void receive(const Post& post) override;
  bool retry(const ExchangeFailed& failure) override;
  void tick(Millis elapsed) override;
  void lose(std::span<const WorkerId> workers) override;
  [[nodiscard]] bool broken() const override { return breaks_in_ == Millis(0); }

  std::optional<Commit> advance() override;
  void deliver(Commit result) override;
  [[nodiscard]] std::map<WorkerId, std::uint32_t> engines_by_worker() const override;

 private:
  SumRound& sums_of(WorkerId worker);

  Purpose purpose_;
  Tickets& tickets_;
  Effects& effects_;
  Ticket party_ = 0;
  std::vector<WorkerId> ranks_;
  std::map<WorkerId, std::uint32_t> stage_of_;
  std::set<WorkerId> travelling_;  // Those that have not come to the route's end.
  std::optional<Millis> breaks_in_;
  std::deque<SumRound> sums_;  // By stage; none if they only talk.
  std::vector<Commit> commits_;
};

}  // namespace ripstop
