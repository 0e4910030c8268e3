#include "coordinator/sum_round.h"

#include <algorithm>
#include <limits>
#include <set>

#include "ripstop/errors.h"

namespace ripstop {
namespace {

/// Up to this many pieces, it is cheaper for each worker to sum all of them than to sum a slice,
/// wait for the others, and read the slices.
constexpr std::size_t kMostPiecesSummedWhole = 3;

/// Adds `metrics` to `totals`, whose values are weighted sums until they are divided.
void accumulate(Metrics& totals, const Metrics& metrics) {
  for (const Metric& metric : metrics) {
    auto total = std::ranges::find(totals, metric.name, &Metric::name);
    if (total == totals.end()) total = totals.insert(total, {metric.name, 0, 0});
    if (metric.weight == 0) continue;
    total->value += metric.weight * metric.value;
    total->weight += metric.weight;
  }
}

}  // namespace

SumRound::SumRound(Request request, std::vector<Member> members,
                   std::span<const std::uint32_t> counts, Tickets& tickets, Effects& effects,
                   std::uint32_t group)
    : request_(std::move(request)),
      members_(std::move(members)),
      tickets_(tickets),
      effects_(effects),
      group_(group),
      missing_engines_(request_.engines) {
  std::uint32_t next = 0;
  for (std::size_t rank = 0; rank < members_.size(); next += counts[rank++]) {
    owed_[members_[rank].worker].first = site_of(members_[rank]);
    plan(members_[rank].worker, {next, next + counts[rank]});
  }
}

SumRound::Site SumRound::site_of(const Member& member) const {
  return request_.on_device ? member.worker : member.host;
}

bool SumRound::needs_exchange() const {
  return request_.purpose != Purpose::kEvaluate &&
         site_of(members_.front()) != site_of(members_.back());
}

void SumRound::plan(WorkerId worker, EngineRange range) {
  std::vector<EngineRange> subtrees = subtrees_of(range, request_.engines);
  std::ranges::copy(subtrees, std::back_inserter(owed_.at(worker).second));
  effects_.emplace_back(Send{{worker}, Plan{std::move(subtrees)}});
}

void SumRound::plan_again(EngineRange subtree) {
  std::vector<Member> idlest_first = members_;
  std::ranges::stable_sort(idlest_first, {},
                           [this](const Member& member) { return engines_owed(member.worker); });
  const auto workers =
      static_cast<std::uint32_t>(std::min<std::size_t>(subtree.size(), members_.size()));
  for (std::uint32_t rank = 0; rank < workers; ++rank) {
    plan(idlest_first[rank].worker, share_of(subtree, rank, workers));
  }
}

std::uint32_t SumRound::engines_owed(WorkerId worker) const {
  std::uint32_t engines = 0;
  if (const auto found = owed_.find(worker); found != owed_.end()) {
    for (const EngineRange& subtree : found->second.second) engines += subtree.size();
  }
  return engines;
}

bool SumRound::owes(WorkerId worker) const {
  return engines_owed(worker) > 0;
}

void SumRound::receive(WorkerId worker, const Computed& computed) {
  const EngineRange engines = computed.piece.engines;
  const auto debt = owed_.find(worker);
  if (debt == owed_.end() || computed.reports.size() != engines.size() ||
      std::erase(debt->second.second, engines) != 1) {
    throw FormatError("a worker reported engines that it was not given");
  }
  missing_engines_ -= engines.size();
  done_[engines.begin] = {worker, debt->second.first, computed};
}

void SumRound::receive(WorkerId worker, const Reduced& reduced) {
  if (reduced.slice >= slices_.size() || slices_[reduced.slice].worker != worker) {
    throw FormatError("a worker reported a slice that it was not given");
  }
  slices_[reduced.slice].sum = reduced.sum;
}

void SumRound::receive(WorkerId worker, const Exchanged& exchanged) {
  if (exchanged.party != party_) return;
  if (const auto courier = travelling_.extract(worker)) {
    exchanged_[courier.mapped()] = exchanged.pieces;
  }
}

void SumRound::receive(const Post& post) {
  if (post.party != party_ || !exchanging()) return;
  effects_.emplace_back(Send{tickets_.groups.at(group_).ranks, post});
}

bool SumRound::retry(const ExchangeFailed& failure) {
  if (failure.party != party_ || !exchanging()) return true;
  break_off_exchange();
  const std::optional<Millis> pause = tickets_.count_failure();
  pause_ = pause.value_or(Millis(0));
  return pause.has_value();
}

void SumRound::lose(std::span<const WorkerId> workers) {
  std::erase_if(members_, [&](const Member& member) {
    return std::ranges::find(workers, member.worker) != workers.end();
  });
  pause_ = {};
  // Once it has ended everywhere, each site has the total, whatever became of its courier.
  if (!exchanging() && !exchanged_.empty()) return;
  break_off_exchange();

  std::vector<EngineRange> missing;
  for (const WorkerId worker : workers) {
    std::ranges::copy(owed_.at(worker).second, std::back_inserter(missing));
    owed_.erase(worker);
  }
  if (request_.purpose != Purpose::kEvaluate) {
    std::set<Site> sites;
    for (const Member& member : members_) sites.insert(site_of(member));
    std::erase_if(done_, [&](const auto& item) {
      if (sites.contains(item.second.site)) return false;
      missing_engines_ += missing.emplace_back(item.second.computed.piece.engines).size();
      return true;
    });
  }
  for (const EngineRange& subtree : missing) plan_again(subtree);
  for (std::uint32_t slice = 0; slice < slices_.size(); ++slice) {
    if (!slices_[slice].sum && !owed_.contains(slices_[slice].worker)) {
      assign_slice(slice, members_[slice % members_.size()].worker);
    }
  }
}

void SumRound::assign_slice(std::uint32_t slice, WorkerId worker) {
  slices_[slice].worker = worker;
  effects_.emplace_back(
      Send{{worker}, Reduce{pieces(), slice, static_cast<std::uint32_t>(slices_.size())}});
}

std::vector<Piece> SumRound::pieces() const {
  std::vector<Piece> pieces;
  for (const auto& [engine, done] : done_) {
    if (done.computed.piece.sum) pieces.push_back(done.computed.piece);
  }
  return pieces;
}

bool SumRound::reduce() {
  // A fused update is cut into slices already.
  if (slices_.empty() && request_.purpose != Purpose::kEvaluate && members_.size() > 1 &&
      done_.size() > kMostPiecesSummedWhole && !request_.fused) {
    slices_.resize(members_.size());
    for (std::uint32_t slice = 0; slice < members_.size(); ++slice) {
      assign_slice(slice, members_[slice].worker);
    }
  }
  return std::ranges::all_of(slices_, [](const Slice& slice) { return slice.sum.has_value(); });
}

bool SumRound::exchange() {
  if (!exchanging() && exchanged_.empty() && pause_ == Millis(0)) begin_exchange();
  return !exchanging() && !exchanged_.empty();
}

void SumRound::begin_exchange() {
  Exchange order;
  std::map<Site, std::uint32_t> ranks;
  for (const Member& member : members_) {
    if (!ranks.emplace(site_of(member), order.ranks.size()).second) continue;
    order.ranks.push_back(member.worker);
    travelling_[member.worker] = site_of(member);
  }
  order.party = party_ = tickets_.convene(group_, order.ranks);

  std::vector<std::vector<Piece>> pieces(ranks.size());
  for (auto next = done_.begin(); next != done_.end();) {
    const Site site = next->second.site;
    const std::uint32_t rank = ranks.at(site);
    EngineRange run{next->first, next->first};
    for (; next != done_.end() && next->second.site == site; ++next) {
      run.end = pieces[rank].emplace_back(next->second.computed.piece).engines.end;
    }
    for (const EngineRange& subtree : subtrees_of(run, request_.engines)) {
      order.holdings.push_back({subtree.begin, subtree.end, rank});
    }
  }
  if (request_.on_device) {
    effects_.emplace_back(Send{order.ranks, order});
    return;
  }
  for (std::size_t rank = 0; rank < pieces.size(); ++rank) {
    order.pieces = std::move(pieces[rank]);
    effects_.emplace_back(Send{{order.ranks[rank]}, order});
  }
}

void SumRound::break_off_exchange() {
  if (!exchanging()) return;
  std::vector<WorkerId> couriers;
  for (const Member& member : members_) {
    if (travelling_.contains(member.worker)) couriers.push_back(member.worker);
  }
  effects_.emplace_back(Send{std::move(couriers), Plan{}});
  travelling_.clear();
  exchanged_.clear();
  party_ = 0;
  tickets_.groups.erase(group_);
}

std::optional<Commit> SumRound::advance() {
  if (missing_engines_ > 0) return std::nullopt;
  if (!(needs_exchange() || !exchanged_.empty() ? exchange() : reduce())) return std::nullopt;
  Commit commit;
  for (const Slice& slice : slices_) commit.slices.push_back(slice.sum.value());
  for (const auto& [engine, done] : done_) {
    if (const auto& tensors = done.computed.piece.tensors) commit.tensors.push_back(*tensors);
    for (const EngineReport& report : done.computed.reports) {
      commit.weight += report.weight;
      accumulate(commit.metrics, report.metrics);
      if (report.shard) commit.shards.push_back(*report.shard);
    }
  }
  for (Metric& metric : commit.metrics) {
    metric.value =
        metric.weight > 0 ? metric.value / metric.weight : std::numeric_limits<double>::quiet_NaN();
  }
  return commit;
}

void SumRound::deliver(Commit result) {
  const bool by_host = !exchanged_.empty() && !request_.on_device;
  for (auto next = members_.begin(); next != members_.end();) {
    const HostId host = next->host;
    std::vector<WorkerId> workers;
    result.offers.clear();
    for (; next != members_.end() && (!by_host || next->host == host); ++next) {
      workers.push_back(next->worker);
      if (next->offer && !request_.on_device) result.offers.push_back(*next->offer);
    }
    result.pieces = by_host ? exchanged_.at(host) : pieces();
    effects_.emplace_back(Send{std::move(workers), result});
  }
}

std::map<WorkerId, std::uint32_t> SumRound::engines_by_worker() const {
  std::map<WorkerId, std::uint32_t> engines;
  for (const auto& [first, done] : done_)
    engines[done.worker] += done.computed.piece.engines.size();
  return engines;
}

}  // namespace ripstop
