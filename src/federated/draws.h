// Everything that an experiment leaves to chance, as pure functions of its seed. What they return
// decides results, and so can never change.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

namespace ripstop::federated {

/// That `fraction` of the nodes, rounded, but at least `least`. They come in the order of names.
std::vector<std::string> choose_nodes(std::vector<std::string> nodes, double fraction,
                                      std::uint64_t least, std::uint64_t seed, std::uint64_t round);

std::uint64_t training_seed(std::uint64_t seed, std::uint64_t round, const std::string& node);
/// The same in every round, so that held-out samples never train.
std::uint64_t held_out_seed(std::uint64_t seed, const std::string& node);

/// The samples of each node, ascending.
using Shares = std::vector<std::vector<std::uint64_t>>;

/// Those that train, and that `share` which is held out. Each has at least one, if it can.
Shares hold_out(std::uint64_t samples, double share, std::uint64_t seed);

// Ways to deal a data set to virtual nodes. Each sample goes to one node. All throw UsageError.

Shares deal_evenly(std::uint64_t samples, std::uint64_t nodes, std::uint64_t seed);
/// Sorted by label, cut into equal shards, and `shards` of those to each node.
Shares deal_shards(std::span<const std::int64_t> labels, std::uint64_t nodes, std::uint64_t shards,
                   std::uint64_t seed);
/// Each label in proportions from Dirichlet(alpha), drawn again until every node has `least`. If
/// `capped`, a node that has reached the mean size gets no more labels.
Shares deal_dirichlet(std::span<const std::int64_t> labels, std::uint64_t nodes, double alpha,
                      std::uint64_t least, bool capped, std::uint64_t seed);

}  // namespace ripstop::federated
