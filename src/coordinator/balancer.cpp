#include "coordinator/balancer.h"

#include <algorithm>
#include <cmath>

#include "plan/placement.h"

namespace ripstop {
namespace {

constexpr double kLearningRate = 0.3;
/// A new placement must save this share of the time, and these seconds, in so many steps in a row.
constexpr double kLeastGain = 0.1;
constexpr double kLeastGainS = 0.005;
constexpr std::uint32_t kStepsOfDoubt = 3;
/// A worker without engines cannot show that it has recovered, so it seems faster at each step.
constexpr double kForgiveness = 0.98;

std::vector<std::uint32_t> even_counts(std::size_t members, std::uint32_t engines) {
  std::vector<std::uint32_t> counts(members);
  const auto workers = static_cast<std::uint32_t>(members);
  for (std::uint32_t rank = 0; rank < workers; ++rank) {
    counts[rank] = share_of({0, engines}, rank, workers).size();
  }
  return counts;
}

double duration_s(std::span<const std::uint32_t> counts, std::span<const double> times) {
  double longest = 0;
  for (std::size_t i = 0; i < counts.size(); ++i) longest = std::max(longest, counts[i] * times[i]);
  return longest;
}

}  // namespace

void Balancer::measure(WorkerId worker, double took_s) {
  const auto [entry, first] = engine_s_.try_emplace(worker, 0);
  if (first || !std::isfinite(took_s) || took_s <= 0) return;
  double& average = entry->second;
  // One hiccup moves the average by little.
  average =
      average == 0 ? took_s : std::lerp(average, std::min(took_s, 2 * average), kLearningRate);
}

std::vector<double> Balancer::times_of(std::span<const WorkerId> members) const {
  std::vector<double> times;
  times.reserve(members.size());
  double fastest = HUGE_VAL;
  for (const WorkerId worker : members) {
    const auto known = engine_s_.find(worker);
    times.push_back(known != engine_s_.end() ? known->second : 0);
    if (times.back() > 0) fastest = std::min(fastest, times.back());
  }
  std::ranges::replace(times, 0.0, std::isfinite(fastest) ? fastest : 1);
  return times;
}

std::vector<std::uint32_t> Balancer::place_step(std::span<const WorkerId> members,
                                                std::uint32_t engines) {
  const std::vector<std::uint32_t> even = even_counts(members.size(), engines);
  if (engines != engines_ || !std::ranges::equal(members, members_)) {
    counts_ = place(members, engines);
    members_.assign(members.begin(), members.end());
    engines_ = engines;
  }
  const std::vector<double> times = times_of(members);
  const std::vector<std::uint32_t> best = counts_by_speed(engines, times);
  const auto worth_it = [&, best_s = duration_s(best, times)](const auto& present) {
    const double present_s = duration_s(present, times);
    return present_s - best_s > std::max(kLeastGain * present_s, kLeastGainS);
  };
  steps_in_doubt_ = worth_it(counts_) ? steps_in_doubt_ + 1 : 0;
  if (!worth_it(even)) {
    counts_ = even;
  } else if (steps_in_doubt_ >= kStepsOfDoubt) {
    counts_ = best;
  }
  for (std::size_t rank = 0; rank < members.size(); ++rank) {
    if (counts_[rank] != 0 || even[rank] == 0) continue;
    if (const auto idle = engine_s_.find(members[rank]); idle != engine_s_.end()) {
      idle->second *= kForgiveness;
    }
  }
  return counts_;
}

std::vector<std::uint32_t> Balancer::place(std::span<const WorkerId> members,
                                           std::uint32_t engines) const {
  return counts_ == even_counts(counts_.size(), engines_)
             ? even_counts(members.size(), engines)
             : counts_by_speed(engines, times_of(members));
}

}  // namespace ripstop
