#include "coordinator/round.h"

#include <algorithm>
#include <limits>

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

Round::Round(Request request, std::span<const WorkerId> members, Effects& effects)
    : request_(std::move(request)), effects_(effects), missing_engines_(request_.engines) {
  plan({0, request_.engines}, members);
}

void Round::plan(EngineRange range, std::span<const WorkerId> members) {
  const auto workers = static_cast<std::uint32_t>(members.size());
  for (std::uint32_t rank = 0; rank < workers; ++rank) {
    const auto subtrees = subtrees_of(share_of(range, rank, workers), request_.engines);
    std::ranges::copy(subtrees, std::back_inserter(owed_[members[rank]]));
    effects_.emplace_back(Send{members[rank], Plan{subtrees}});
  }
}

std::uint32_t Round::engines_owed(WorkerId worker) const {
  std::uint32_t engines = 0;
  if (const auto found = owed_.find(worker); found != owed_.end()) {
    for (const EngineRange& subtree : found->second) engines += subtree.size();
  }
  return engines;
}

bool Round::owes(WorkerId worker) const {
  return engines_owed(worker) > 0;
}

void Round::receive(WorkerId worker, const Computed& computed) {
  const EngineRange engines = computed.piece.engines;
  if (std::erase(owed_[worker], engines) != 1 || computed.reports.size() != engines.size()) {
    throw FormatError("a worker reported engines that it was not given");
  }
  missing_engines_ -= engines.size();
  computed_[engines.begin] = computed;
}

void Round::receive(WorkerId worker, const Reduced& reduced) {
  if (reduced.slice >= slices_.size() || slices_[reduced.slice].worker != worker) {
    throw FormatError("a worker reported a slice that it was not given");
  }
  slices_[reduced.slice].sum = reduced.sum;
}

void Round::lose(WorkerId worker, std::span<const WorkerId> members) {
  std::vector<WorkerId> idlest_first(members.begin(), members.end());
  for (const EngineRange& subtree : std::exchange(owed_[worker], {})) {
    std::ranges::stable_sort(idlest_first, {}, [this](WorkerId id) { return engines_owed(id); });
    plan(subtree,
         std::span(idlest_first).first(std::min<std::size_t>(subtree.size(), members.size())));
  }
  for (std::uint32_t slice = 0; slice < slices_.size(); ++slice) {
    if (slices_[slice].worker == worker && !slices_[slice].sum) {
      assign_slice(slice, members[slice % members.size()]);
    }
  }
}

void Round::assign_slice(std::uint32_t slice, WorkerId worker) {
  slices_[slice].worker = worker;
  effects_.emplace_back(
      Send{worker, Reduce{pieces(), slice, static_cast<std::uint32_t>(slices_.size())}});
}

std::vector<Piece> Round::pieces() const {
  std::vector<Piece> pieces;
  pieces.reserve(computed_.size());
  for (const auto& [engine, computed] : computed_) pieces.push_back(computed.piece);
  return pieces;
}

std::optional<Commit> Round::advance(std::span<const WorkerId> members) {
  if (missing_engines_ > 0) return std::nullopt;
  if (slices_.empty() && request_.purpose != Purpose::kEvaluate && members.size() > 1 &&
      computed_.size() > kMostPiecesSummedWhole) {
    slices_.resize(members.size());
    for (std::uint32_t slice = 0; slice < members.size(); ++slice) {
      assign_slice(slice, members[slice]);
    }
  }
  Commit commit;
  for (const Slice& slice : slices_) {
    if (!slice.sum) return std::nullopt;
    commit.slices.push_back(*slice.sum);
  }
  commit.pieces = pieces();
  for (const auto& [engine, computed] : computed_) {
    for (const EngineReport& report : computed.reports) {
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

}  // namespace ripstop
