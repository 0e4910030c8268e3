#include "kernels/lamb.h"

#include <cmath>
#include <random>
#include <vector>

#include <gtest/gtest.h>

namespace ripstop {
namespace {

constexpr LambRule kRule{.lr = 0.01, .beta1 = 0.9, .beta2 = 0.99, .eps = 1e-6, .weight_decay = 0.1};

std::vector<float> noise(std::size_t count, unsigned seed) {
  std::mt19937 random(seed);
  std::normal_distribution<float> normal;
  std::vector<float> values(count);
  for (float& value : values) value = normal(random);
  return values;
}

std::vector<float> after_steps(std::vector<float> weights, unsigned steps, InstructionSet set) {
  std::vector<float> first(weights.size());
  std::vector<float> second(weights.size());
  for (unsigned step = 1; step <= steps; ++step) {
    lamb_update(kRule, step, 0.5, noise(weights.size(), step).data(), {first.data(), second.data()},
                weights, set);
  }
  return weights;
}

TEST(Lamb, EveryInstructionSetGivesTheSameBits) {
  for (const std::size_t count : {0U, 1U, 17U, 1024U, 2500U}) {
    const std::vector<float> expected = after_steps(noise(count, 0), 3, InstructionSet::kPortable);
    for (const InstructionSet set : supported_instruction_sets()) {
      EXPECT_EQ(after_steps(noise(count, 0), 3, set), expected) << name_of(set) << " " << count;
    }
  }
}

TEST(Lamb, AStepIsAsLongAsTheRateTimesTheNormOfTheWeights) {
  const std::vector<float> before = noise(2500, 0);
  const std::vector<float> after = after_steps(before, 1, supported_instruction_sets().back());
  double norm = 0;
  double length = 0;
  for (std::size_t i = 0; i < before.size(); ++i) {
    norm = std::hypot(norm, before[i]);
    length = std::hypot(length, after[i] - before[i]);
  }
  EXPECT_NEAR(length, kRule.lr * norm, 1e-5);
}

TEST(Lamb, WeightsOfZeroTakeAdamsStep) {
  const std::vector<float> gradient = noise(40, 1);
  const std::vector<float> after =
      after_steps(std::vector<float>(40), 1, InstructionSet::kPortable);
  for (std::size_t i = 0; i < after.size(); ++i) {
    EXPECT_NEAR(after[i], -std::copysign(kRule.lr, gradient[i]), 1e-5);
  }
}

}  // namespace
}  // namespace ripstop
