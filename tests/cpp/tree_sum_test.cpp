#include "kernels/tree_sum.h"

#include <vector>

#include <gtest/gtest.h>

#include "plan/placement.h"
#include "reference_sum.h"

namespace ripstop {
namespace {

constexpr std::size_t kTermLength = 1100;  // More than one block, and no multiple of it.
constexpr double kTotalWeight = 37;

template <class T>
std::byte* raw(std::vector<T>& values) {
  return reinterpret_cast<std::byte*>(values.data());
}

/// Engine `e` has the weight `e + 1`, and no gradient if its vector is empty.
template <class T>
std::vector<T> reference_mean(const std::vector<std::vector<T>>& gradients) {
  std::vector<T> mean;
  std::vector<std::optional<T>> leaves(gradients.size());
  for (std::size_t i = 0; i < kTermLength; ++i) {
    for (std::size_t e = 0; e < gradients.size(); ++e) {
      if (!gradients[e].empty()) leaves[e] = static_cast<T>(e + 1) * gradients[e][i];
    }
    mean.push_back(*reference_sum(leaves) / static_cast<T>(kTotalWeight));
  }
  return mean;
}

template <class T>
std::vector<T> mean_on_workers(std::vector<std::vector<T>>& gradients, std::uint32_t workers) {
  const Kernels kernels = kernels_for(sizeof(T) == 4 ? DType::kFloat32 : DType::kFloat64);
  const auto engines = static_cast<std::uint32_t>(gradients.size());
  std::vector<std::vector<T>> storage(engines);
  std::vector<Term> sums;
  for (std::uint32_t rank = 0; rank < workers; ++rank) {
    for (const EngineRange subtree : subtrees_of(share_of({0, engines}, rank, workers), engines)) {
      std::vector<Term> leaves;
      for (std::uint32_t e = subtree.begin; e < subtree.end; ++e) {
        if (!gradients[e].empty()) leaves.push_back({e, raw(gradients[e]), e + 1});
      }
      if (leaves.empty()) continue;
      storage[subtree.begin].resize(kTermLength);
      tree_sum(kernels, leaves, kTermLength, raw(storage[subtree.begin]));
      sums.push_back({subtree.begin, raw(storage[subtree.begin]), std::nullopt});
    }
  }
  std::vector<T> mean(kTermLength);
  tree_mean(kernels, sums, kTermLength, kTotalWeight, raw(mean));
  return mean;
}

template <class T>
void check_every_placement(bool with_gaps) {
  std::mt19937 random(1);
  for (const std::uint32_t engines : {1, 2, 3, 7, 8, 12, 33, 100}) {
    std::vector<std::vector<T>> gradients(engines);
    for (std::uint32_t e = 0; e < engines; ++e) {
      if (!with_gaps || e == engines / 2 || random() % 2 == 0) {
        gradients[e] = scattered_values<T>(kTermLength, random);
      }
    }
    const std::vector<T> expected = reference_mean(gradients);
    for (std::uint32_t workers = 1; workers <= engines + 1; ++workers) {
      ASSERT_EQ(mean_on_workers(gradients, workers), expected)
          << engines << " engines on " << workers << " workers";
    }
  }
}

TEST(TreeSum, EqualsTheReferenceOnAnyNumberOfWorkers) {
  check_every_placement<float>(false);
  check_every_placement<double>(false);
}

TEST(TreeSum, EnginesWithoutAGradientDoNotReshapeTheTree) {
  check_every_placement<float>(true);
}

TEST(TreeSum, AddsPairsRatherThanFromLeftToRight) {
  // From left to right, the first 1 would vanish and the second remain.
  std::vector<std::vector<float>> values{{1e8F}, {1}, {-1e8F}, {1}};
  std::vector<Term> terms;
  for (std::uint32_t e = 0; e < 4; ++e) terms.push_back({e, raw(values[e]), std::nullopt});
  tree_sum(kernels_for(DType::kFloat32), terms, 1, raw(values[0]));
  EXPECT_EQ(values[0][0], 0);
}

}  // namespace
}  // namespace ripstop
