#include "federated/draws.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <map>
#include <numbers>
#include <numeric>

#include <fmt/format.h>

#include "plan/sample_order.h"
#include "plan/seeds.h"
#include "ripstop/errors.h"

namespace ripstop::federated {
namespace {

constexpr int kMostDirichletDraws = 1000;

std::uint64_t number_for(const std::string& node) {
  std::uint64_t number = node.size();
  for (const char c : node) number = mix(number ^ static_cast<unsigned char>(c));
  return number;
}

/// The standard library's distributions differ between its makers.
class Dice {
 public:
  explicit Dice(std::uint64_t seed) : seed_(mix(seed)) {}

  /// The logarithm of a Gamma(shape) variate, by Marsaglia and Tsang's method. The variate itself
  /// would underflow for a small shape.
  double log_gamma(double shape) {
    const double boost = shape < 1 ? std::log(uniform()) / shape : 0;
    const double d = (shape < 1 ? shape + 1 : shape) - (1.0 / 3);
    while (true) {
      const double radius = std::sqrt(-2 * std::log(uniform()));
      const double x = radius * std::cos(2 * std::numbers::pi * uniform());
      const double v = std::pow(1 + (x / std::sqrt(9 * d)), 3);
      if (v > 0 && std::log(uniform()) < (x * x / 2) + (d * (1 - v + std::log(v)))) {
        return std::log(d * v) + boost;
      }
    }
  }

 private:
  double uniform() { return (static_cast<double>(mix(seed_ + drawn_++) >> 12) + 0.5) * 0x1p-52; }

  std::uint64_t seed_;
  std::uint64_t drawn_ = 0;
};

std::vector<std::uint64_t> shuffled(std::uint64_t size, std::uint64_t seed) {
  std::vector<std::uint64_t> order(size);
  for (std::uint64_t i = 0; i < size; ++i) order[i] = permute(i, size, seed);
  return order;
}

Shares ascending(Shares shares) {
  for (auto& share : shares) std::ranges::sort(share);
  return shares;
}

void check_enough(std::uint64_t samples, std::uint64_t nodes, std::uint64_t each) {
  if (nodes > 0 && each > 0 && samples / nodes >= each) return;
  throw UsageError(fmt::format("{} samples cannot give {} nodes {} each. Use fewer nodes.", samples,
                               nodes, each));
}

void deal_label(std::span<const std::uint64_t> samples, double alpha, double cap, Dice& dice,
                Shares& shares) {
  std::vector<double> weights;
  for (const auto& share : shares) {
    const double drawn = dice.log_gamma(alpha);
    const bool full = static_cast<double>(share.size()) >= cap;
    weights.push_back(full ? -std::numeric_limits<double>::infinity() : drawn);
  }
  const double highest = std::ranges::max(weights);
  for (double& weight : weights) weight = std::exp(weight - highest);
  std::partial_sum(weights.begin(), weights.end(), weights.begin());
  std::size_t begin = 0;
  for (std::size_t node = 0; node < shares.size(); ++node) {
    const auto end = static_cast<std::size_t>(weights[node] / weights.back() *
                                              static_cast<double>(samples.size()));
    for (; begin < end; ++begin) shares[node].push_back(samples[begin]);
  }
}

}  // namespace

std::vector<std::string> choose_nodes(std::vector<std::string> nodes, double fraction,
                                      std::uint64_t least, std::uint64_t seed,
                                      std::uint64_t round) {
  std::ranges::sort(nodes, {}, [&](const std::string& node) {
    return derive_seed(seed, SeedUse::kNodeChoice, round, number_for(node));
  });
  const auto share = std::llround(fraction * static_cast<double>(nodes.size()));
  nodes.resize(std::min<std::size_t>(nodes.size(), std::max<std::uint64_t>(least, share)));
  std::ranges::sort(nodes);
  return nodes;
}

std::uint64_t training_seed(std::uint64_t seed, std::uint64_t round, const std::string& node) {
  return derive_seed(seed, SeedUse::kNodeTraining, round, number_for(node));
}

std::uint64_t held_out_seed(std::uint64_t seed, const std::string& node) {
  return derive_seed(seed, SeedUse::kHeldOut, 0, number_for(node));
}

Shares hold_out(std::uint64_t samples, double share, std::uint64_t seed) {
  auto held = static_cast<std::uint64_t>(std::llround(share * static_cast<double>(samples)));
  if (share > 0 && share < 1 && samples > 1) held = std::clamp<std::uint64_t>(held, 1, samples - 1);
  Shares shares(2);
  for (std::uint64_t i = 0; i < samples; ++i) {
    shares[permute(i, samples, seed) < held ? 1 : 0].push_back(i);
  }
  return shares;
}

Shares deal_evenly(std::uint64_t samples, std::uint64_t nodes, std::uint64_t seed) {
  check_enough(samples, nodes, 1);
  Shares shares(nodes);
  for (std::uint64_t i = 0; i < samples; ++i)
    shares[permute(i, samples, seed) % nodes].push_back(i);
  return shares;
}

Shares deal_shards(std::span<const std::int64_t> labels, std::uint64_t nodes, std::uint64_t shards,
                   std::uint64_t seed) {
  check_enough(labels.size(), nodes, shards);
  std::vector<std::uint64_t> order = shuffled(labels.size(), seed);
  std::ranges::stable_sort(order, {}, [&](std::uint64_t sample) { return labels[sample]; });
  const std::uint64_t all = nodes * shards;
  Shares shares(nodes);
  for (std::uint64_t i = 0; i < order.size(); ++i) {
    shares[permute(i * all / order.size(), all, mix(seed)) / shards].push_back(order[i]);
  }
  return ascending(std::move(shares));
}

Shares deal_dirichlet(std::span<const std::int64_t> labels, std::uint64_t nodes, double alpha,
                      std::uint64_t least, bool capped, std::uint64_t seed) {
  check_enough(labels.size(), nodes, least);
  std::map<std::int64_t, std::vector<std::uint64_t>> by_label;
  for (const std::uint64_t sample : shuffled(labels.size(), seed)) {
    by_label[labels[sample]].push_back(sample);
  }
  const double cap = static_cast<double>(labels.size()) / static_cast<double>(capped ? nodes : 1);
  Dice dice(seed);
  for (int draw = 0; draw < kMostDirichletDraws; ++draw) {
    Shares shares(nodes);
    for (const auto& [label, samples] : by_label) deal_label(samples, alpha, cap, dice, shares);
    if (std::ranges::all_of(shares, [&](const auto& share) { return share.size() >= least; })) {
      return ascending(std::move(shares));
    }
  }
  throw UsageError(fmt::format(
      "in {} draws, alpha={} always left one of {} nodes with under {} samples. Raise alpha, lower "
      "min_samples, or use fewer nodes.",
      kMostDirichletDraws, alpha, nodes, least));
}

}  // namespace ripstop::federated
