#include "plan/partition.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <utility>

#include <fmt/format.h>

#include "plan/schedule.h"
#include "ripstop/errors.h"

namespace ripstop {
namespace {

/// Forward is about a third of a layer's time.
constexpr double kRecomputeFactor = 4.0 / 3;

/// What grows with a stage, layer by layer.
class Load {
 public:
  Load(std::uint32_t stage, const PartitionGoal& goal)
      : in_flight_(most_in_flight(goal.schedule, stage, goal.stages, goal.engines)),
        // The weights, a gradient, two moments, and the tree's partial sums.
        copies_(4 + std::bit_width(std::max(goal.engines, 2U) - 1)),
        recomputes_(goal.recompute && in_flight_ > 1) {}

  void add(const Layer& layer) {
    time_s += layer.time_s * (recomputes_ ? kRecomputeFactor : 1);
    bytes += (copies_ * layer.trained_bytes) + layer.fixed_bytes +
             ((recomputes_ ? 1 : in_flight_) * layer.activation_bytes);
  }

  double time_s = 0;
  std::uint64_t bytes = 0;

 private:
  std::uint64_t in_flight_;
  std::uint64_t copies_;
  bool recomputes_;
};

/// What is to be balanced, and then what breaks a tie.
using Burden = std::pair<double, double>;
constexpr Burden kUnbearable{HUGE_VAL, HUGE_VAL};

Burden burden_of(const Load& load, const PartitionGoal& goal) {
  const auto bytes = static_cast<double>(load.bytes);
  if (goal.balance == Balance::kMemory) return {bytes, load.time_s};
  return load.bytes > goal.capacity_bytes.value_or(UINT64_MAX) ? kUnbearable
                                                               : Burden{load.time_s, bytes};
}

/// Takes stages * layers^2 steps. Returns nothing if no cut is bearable.
std::vector<std::size_t> best_cuts(std::span<const Layer> layers, const PartitionGoal& goal) {
  struct Rest {
    Burden worst = kUnbearable;
    std::size_t end = 0;
  };
  // rests[s][i] is the best for stage s and all later ones, if s begins at layer i.
  std::vector rests(goal.stages + 1, std::vector<Rest>(layers.size() + 1));
  rests.back().back().worst = {0, 0};
  for (std::uint32_t stage = goal.stages; stage-- > 0;) {
    for (std::size_t begin = 0; begin < layers.size(); ++begin) {
      if (begin != 0 && !layers[begin].can_begin_stage) continue;
      Load load(stage, goal);
      for (std::size_t end = begin + 1; end <= layers.size(); ++end) {
        load.add(layers[end - 1]);
        const Burden own = burden_of(load, goal);
        const Burden later = rests[stage + 1][end].worst;
        const Burden worst{std::max(own.first, later.first), std::max(own.second, later.second)};
        if (worst < rests[stage][begin].worst) rests[stage][begin] = {worst, end};
      }
    }
  }
  if (rests[0][0].worst == kUnbearable) return {};
  std::vector<std::size_t> firsts{0};
  for (std::uint32_t stage = 0; stage + 1 < goal.stages; ++stage) {
    firsts.push_back(rests[stage][firsts.back()].end);
  }
  return firsts;
}

}  // namespace

std::vector<std::size_t> partition(std::span<const Layer> layers, const PartitionGoal& goal) {
  const auto after_first = layers.subspan(std::min<std::size_t>(1, layers.size()));
  const auto blocks = 1 + std::ranges::count_if(after_first, &Layer::can_begin_stage);
  if (std::cmp_less(blocks, goal.stages)) {
    throw UsageError(
        fmt::format("stages={0} needs as many blocks, and the model can be cut into only {1}. Use "
                    "stages={1}.",
                    goal.stages, blocks));
  }
  if (std::vector<std::size_t> firsts = best_cuts(layers, goal); !firsts.empty()) return firsts;
  PartitionGoal by_memory = goal;
  by_memory.balance = Balance::kMemory;
  return best_cuts(layers, by_memory);
}

std::vector<StageSummary> summarise(std::span<const Layer> layers,
                                    std::span<const std::size_t> firsts,
                                    const PartitionGoal& goal) {
  std::vector<StageSummary> stages;
  for (std::uint32_t stage = 0; stage < firsts.size(); ++stage) {
    const std::size_t end = stage + 1 < firsts.size() ? firsts[stage + 1] : layers.size();
    const auto own = layers.subspan(firsts[stage], end - firsts[stage]);
    Load load(stage, goal);
    std::uint64_t parameters = 0;
    for (const Layer& layer : own) {
      load.add(layer);
      parameters += layer.parameters;
    }
    stages.push_back({own.front().name, own.back().name, static_cast<std::uint32_t>(own.size()),
                      parameters, load.time_s, load.bytes});
  }
  return stages;
}

std::vector<std::size_t> steady_cuts(std::vector<std::size_t> cuts,
                                     const std::vector<std::vector<std::size_t>>& tied) {
  for (const std::vector<std::size_t>& users : tied) {
    if (users.size() < 2) continue;
    const auto after = [&](std::size_t layer) { return std::ranges::upper_bound(cuts, layer); };
    std::vector<std::size_t> widest;
    for (std::size_t i = 1; i < users.size(); ++i) {
      std::vector<std::size_t> gap(after(users[i - 1]), after(users[i]));
      if (gap.size() > widest.size()) widest = std::move(gap);
    }
    if (2 * widest.size() > cuts.size()) {
      cuts = std::move(widest);
    } else {
      cuts.erase(after(users.front()), after(users.back()));
    }
  }
  return cuts;
}

}  // namespace ripstop
