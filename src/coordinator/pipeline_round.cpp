#include "coordinator/pipeline_round.h"

#include <algorithm>

#include "ripstop/errors.h"

namespace ripstop {

PipelineRound::PipelineRound(std::vector<Holders> stages, Tickets& tickets, Effects& effects)
    : purpose_(stages.front().request.purpose), tickets_(tickets), effects_(effects) {
  Route route;
  for (std::uint32_t stage = 0; stage < stages.size(); ++stage) {
    auto& [request, members] = stages[stage];
    const auto holders = static_cast<std::uint32_t>(members.size());
    std::vector<std::uint32_t> counts;
    for (std::uint32_t rank = 0; rank < holders; ++rank) {
      const Member& member = members[rank];
      const EngineRange engines = share_of({0, request.engines}, rank, holders);
      route.legs.push_back({member.worker, member.host, stage, engines});
      counts.push_back(engines.size());
      ranks_.push_back(member.worker);
      stage_of_[member.worker] = stage;
    }
    if (purpose_ == Purpose::kConfer) continue;
    sums_.emplace_back(std::move(request), std::move(members), counts, tickets, effects, stage);
  }
  route.party = party_ = tickets.convene(Tickets::kRoute, ranks_);
  travelling_.insert(ranks_.begin(), ranks_.end());
  // As one message, so that all of a host's workers have it before one can hand something on.
  effects_.emplace_back(Send{ranks_, std::move(route)});
}

SumRound& PipelineRound::sums_of(WorkerId worker) {
  if (sums_.empty() || !stage_of_.contains(worker)) {
    throw FormatError("a worker reported on a pass that it has no part in");
  }
  return sums_[stage_of_.at(worker)];
}

void PipelineRound::receive(WorkerId worker, const Computed& computed) {
  sums_of(worker).receive(worker, computed);
}

void PipelineRound::receive(WorkerId worker, const Reduced& reduced) {
  sums_of(worker).receive(worker, reduced);
}

void PipelineRound::receive(WorkerId worker, const Exchanged& exchanged) {
  if (exchanged.party == party_) {
    travelling_.erase(worker);
  } else if (!sums_.empty()) {
    sums_of(worker).receive(worker, exchanged);
  }
}

void PipelineRound::receive(const Post& post) {
  if (post.party == party_) effects_.emplace_back(Send{ranks_, post});
  for (SumRound& sums : sums_) sums.receive(post);
}

bool PipelineRound::retry(const ExchangeFailed& failure) {
  if (failure.party != party_) {
    return std::ranges::all_of(sums_, [&](SumRound& sums) { return sums.retry(failure); });
  }
  if (breaks_in_) return true;
  const std::optional<Millis> pause = tickets_.count_failure();
  breaks_in_ = pause.value_or(Millis(0));
  return pause.has_value();
}

void PipelineRound::tick(Millis elapsed) {
  if (breaks_in_) *breaks_in_ -= std::min(*breaks_in_, elapsed);
  for (SumRound& sums : sums_) sums.tick(elapsed);
}

void PipelineRound::lose(std::span<const WorkerId> /*workers*/) {
  breaks_in_ = Millis(0);
}

std::optional<Commit> PipelineRound::advance() {
  if (breaks_in_ || !travelling_.empty()) return std::nullopt;
  commits_.clear();
  for (SumRound& sums : sums_) {
    if (std::optional<Commit> commit = sums.advance()) commits_.push_back(std::move(*commit));
  }
  if (commits_.size() < sums_.size()) return std::nullopt;
  return commits_.empty() ? Commit{} : commits_.back();  // The last stage has the loss.
}

void PipelineRound::deliver(Commit result) {
  if (sums_.empty()) effects_.emplace_back(Send{ranks_, result});
  for (std::size_t stage = 0; stage < sums_.size(); ++stage) {
    Commit own = result;
    own.slices = commits_[stage].slices;
    if (purpose_ != Purpose::kEvaluate) own.tensors = commits_[stage].tensors;
    sums_[stage].deliver(std::move(own));
  }
}

std::map<WorkerId, std::uint32_t> PipelineRound::engines_by_worker() const {
  std::map<WorkerId, std::uint32_t> engines;
  for (const SumRound& sums : sums_) engines.merge(sums.engines_by_worker());
  return engines;
}

}  // namespace ripstop
