// Sums along the fixed binary tree over the engines.
//
// A node of the tree covers the engines whose numbers share a binary prefix, and its value is its
// left child's plus its right child's. A child without a term is left out. The tree's shape thus
// depends on engine numbers alone, and a subtree that was summed elsewhere can stand in for its
// leaves without changing a bit.
//
// Cost: each term is read once and the output written once; inner nodes stay in the L1 cache.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include "kernels/elementwise.h"

namespace ripstop {

/// With a `weight`, one engine's gradient. Without, the sum of the subtree that starts at `engine`.
struct Term {
  std::uint32_t engine = 0;
  const std::byte* data = nullptr;
  std::optional<double> weight;
};

/// The same term from a later element on.
inline Term advanced(const Kernels& kernels, Term term, std::size_t elements) {
  term.data += elements * (term.weight ? kernels.gradient_size : kernels.sum_size);
  return term;
}

// Both need at least one term, in ascending order of engine.

/// Writes `count` sums to `out`, which may be the first term's data.
void tree_sum(const Kernels& kernels, std::span<const Term> terms, std::size_t count,
              std::byte* out);

/// Writes `count` sums, divided by `divisor` and rounded to the gradient's type, to `out`.
void tree_mean(const Kernels& kernels, std::span<const Term> terms, std::size_t count,
               double divisor, std::byte* out);

}  // namespace ripstop
