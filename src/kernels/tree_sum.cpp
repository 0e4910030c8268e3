#include "kernels/tree_sum.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <utility>

namespace ripstop {
namespace {

constexpr std::size_t kBlockBytes = 4096;

struct alignas(64) Scratch {
  std::array<std::byte, kBlockBytes> bytes;
};

/// The tree over one cache-sized run of elements.
struct Block {
  const Kernels& kernels;
  std::size_t begin;
  std::size_t count;

  /// The terms under the two children of the lowest node that covers all of them.
  static auto split(std::span<const Term> terms) {
    const std::uint32_t bit = std::bit_floor(terms.front().engine ^ terms.back().engine);
    const auto right =
        std::ranges::partition_point(terms, [bit](const Term& t) { return (t.engine & bit) == 0; });
    return std::pair(std::span(terms.begin(), right), std::span(right, terms.end()));
  }

  /// Returns where the sum is: at `out`, unless it exists already.
  const std::byte* sum(std::span<const Term> terms, std::byte* out) const {
    if (terms.size() == 1) {
      const Term& term = terms.front();
      if (!term.weight) return term.data + (begin * kernels.sum_size);
      kernels.weigh(out, term.data + (begin * kernels.gradient_size), *term.weight, count);
      return out;
    }
    const auto [left, right] = split(terms);
    Scratch scratch;
    const std::byte* right_sum = sum(right, scratch.bytes.data());
    kernels.add(out, sum(left, out), right_sum, count);
    return out;
  }

  void mean(std::span<const Term> terms, double divisor, std::byte* out) const {
    Scratch first;
    if (terms.size() == 1) {
      kernels.average(out, sum(terms, first.bytes.data()), nullptr, divisor, count);
      return;
    }
    const auto [left, right] = split(terms);
    Scratch second;
    kernels.average(out, sum(left, first.bytes.data()), sum(right, second.bytes.data()), divisor,
                    count);
  }
};

template <class Action>
void for_each_block(const Kernels& kernels, std::size_t count, Action action) {
  const std::size_t step = kBlockBytes / kernels.sum_size;
  for (std::size_t begin = 0; begin < count; begin += step) {
    action(Block{kernels, begin, std::min(step, count - begin)});
  }
}

}  // namespace

void tree_sum(const Kernels& kernels, std::span<const Term> terms, std::size_t count,
              std::byte* out) {
  for_each_block(kernels, count, [&](const Block& block) {
    std::byte* target = out + (block.begin * kernels.sum_size);
    const std::byte* sum = block.sum(terms, target);
    if (sum != target) std::memcpy(target, sum, block.count * kernels.sum_size);
  });
}

void tree_mean(const Kernels& kernels, std::span<const Term> terms, std::size_t count,
               double divisor, std::byte* out) {
  for_each_block(kernels, count, [&](const Block& block) {
    block.mean(terms, divisor, out + (block.begin * kernels.gradient_size));
  });
}

}  // namespace ripstop
