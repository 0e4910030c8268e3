#include "collective/blocks.h"

#include <algorithm>
#include <array>
#include <cstring>

namespace ripstop {
namespace {

constexpr std::byte kUnknown{0};
constexpr std::byte kAllZeros{1};

alignas(64) constexpr std::array<std::byte, kBlockElements * sizeof(double)> kZeros{};

}  // namespace

Blocks::Blocks(const Kernels& kernels, std::vector<MarkedTerm> terms, std::size_t elements)
    : kernels_(kernels), terms_(std::move(terms)), elements_(elements), current_(terms_.size()) {}

std::span<const Term> Blocks::terms_of(std::size_t block) {
  for (std::size_t i = 0; i < terms_.size(); ++i) {
    const auto& [term, marks] = terms_[i];
    current_[i] = advanced(kernels_, term, block * kBlockElements);
    if (marks != nullptr && marks[block] == kAllZeros) current_[i].data = kZeros.data();
  }
  return current_;
}

void Blocks::sum(std::byte* out, std::byte* marks) {
  for (std::size_t block = 0; block < blocks_in(elements_); ++block) {
    const std::size_t count = std::min(kBlockElements, elements_ - (block * kBlockElements));
    const std::span<const Term> terms = terms_of(block);
    const bool zeros = std::ranges::all_of(terms, [&](const Term& term) {
      if (!term.weight) return term.data == kZeros.data();
      return kernels_.all_zeros(term.data, count);
    });
    std::byte* target = out + (block * kBlockElements * kernels_.sum_size);
    if (!zeros) {
      tree_sum(kernels_, terms, count, target);
    } else if (marks[block] != kAllZeros) {
      std::memset(target, 0, count * kernels_.sum_size);
    }
    marks[block] = zeros ? kAllZeros : kUnknown;
  }
}

}  // namespace ripstop
