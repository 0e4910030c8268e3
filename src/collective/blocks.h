// Dense sums, block by block.
//
// The gradient of an embedding is mostly zeros. So a partial sum has a mark for each block that is
// known to hold only zeros, and such a block is neither read nor written again. Its zeros are
// there all the same: a reader may ignore the marks.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "kernels/tree_sum.h"

namespace ripstop {

constexpr std::size_t blocks_in(std::size_t elements) {
  return (elements + kBlockElements - 1) / kBlockElements;
}

struct MarkedTerm {
  Term term;
  const std::byte* marks = nullptr;  ///< One for each block, if the term is a partial sum.
};

/// The dense terms of one parameter, in ascending order of engine.
class Blocks {
 public:
  Blocks(const Kernels& kernels, std::vector<MarkedTerm> terms, std::size_t elements);

  /// The terms from that block on, until the next call.
  std::span<const Term> terms_of(std::size_t block);

  /// Writes the tree sum and keeps its marks true. Both may be those of the first term.
  void sum(std::byte* out, std::byte* marks);

 private:
  Kernels kernels_;
  std::vector<MarkedTerm> terms_;
  std::size_t elements_;
  std::vector<Term> current_;
};

}  // namespace ripstop
