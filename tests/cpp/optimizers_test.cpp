#include "kernels/optimizers.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <random>
#include <vector>

#include <gtest/gtest.h>

#include "reference_sum.h"

namespace ripstop {
namespace {

constexpr std::size_t kWeights = 2500;
constexpr double kScale = 0.37;

constexpr std::array<UpdateRule, 5> kRules{{
    {.lr = 0.1},
    {.lr = 0.1, .weight_decay = 0.2, .momentum = 0.8, .dampening = 0.3},
    {.lr = 0.1, .momentum = 0.8, .nesterov = true, .maximize = true},
    {UpdateMethod::kAdam, 0.01, 0.2, 0.9, 0.99, 1e-6},
    {UpdateMethod::kAdamW, 0.01, 0.2, 0.9, 0.99, 1e-6},
}};

struct Trained {
  std::vector<float> weights = std::vector<float>(kWeights, 1);
  std::vector<float> follower = weights;  ///< It gets only the deltas.
  // The first step must not read these.
  std::vector<float> first = std::vector<float>(kWeights, 1e9);
  std::vector<float> second = first;

  bool operator==(const Trained&) const = default;
};

Trained train(const UpdateRule& rule, InstructionSet set, std::size_t slice) {
  std::mt19937 random(1);
  Trained state;
  std::vector<float> delta(kWeights);
  for (std::uint64_t step = 0; step < 4; ++step) {
    const auto left = scattered_values<float>(kWeights, random);
    const auto right = scattered_values<float>(kWeights, random);
    const Stepper stepper(rule, step, kScale, set);
    for (std::size_t at = 0; at < kWeights; at += slice) {
      const std::size_t count = std::min(slice, kWeights - at);
      const Moments moments{&state.first[at], &state.second[at]};
      stepper.advance({&left[at], &right[at]}, moments, moments, &delta[at], &state.weights[at],
                      count);
      stepper.apply(&delta[at], &state.follower[at], count);
    }
  }
  return state;
}

TEST(Optimizers, EveryInstructionSetAndSlicingGivesTheSameBits) {
  for (const UpdateRule& rule : kRules) {
    const Trained scalar = train(rule, InstructionSet::kPortable, 1);
    EXPECT_EQ(scalar.weights, scalar.follower);
    EXPECT_NE(scalar.weights, Trained().weights);
    for (const InstructionSet set : supported_instruction_sets()) {
      for (const std::size_t slice : {7, 33, 1024}) {
        EXPECT_TRUE(train(rule, set, slice) == scalar) << name_of(set) << ", slices of " << slice;
      }
    }
  }
}

TEST(Optimizers, AdamsFirstStepMovesEachWeightByTheRate) {
  const std::vector<float> gradient{3, -0.01F, 500};
  std::vector<float> weights{1, 1, 1};
  std::vector<float> first(3);
  std::vector<float> second(3);
  Stepper({UpdateMethod::kAdamW, 0.25, 2, 0.9, 0.999, 1e-12}, 0, 1)
      .advance_in_place(gradient.data(), {first.data(), second.data()}, weights.data(), 3);
  EXPECT_NEAR(weights[0], 0.25, 1e-6);
  EXPECT_NEAR(weights[1], 0.75, 1e-6);
  EXPECT_NEAR(first[2], 50, 1e-4);
  EXPECT_NEAR(second[2], 250, 1e-3);
}

TEST(Optimizers, ASingleAddendKeepsTheSignOfZero) {
  const float gradient = -0.0F;
  float weight = 1;
  float delta = 1;
  Stepper({.lr = 1}, 0, 1).advance({&gradient}, {}, {}, &delta, &weight, 1);
  EXPECT_TRUE(std::signbit(delta));
}

TEST(Optimizers, TheSumOfSquaresIsTheSameEverywhereAndFiniteIfTheGradientIs) {
  std::mt19937 random(1);
  auto values = scattered_values<float>(1001, random);
  values[5] = std::numeric_limits<float>::max();
  const double portable = sum_of_squares({values.data()}, 1001, InstructionSet::kPortable);
  EXPECT_NEAR(std::sqrt(portable) / values[5], 1, 1e-9);
  values[5] = 0;
  for (const InstructionSet set : supported_instruction_sets()) {
    EXPECT_EQ(sum_of_squares({values.data()}, 1001, set),
              sum_of_squares({values.data()}, 1001, InstructionSet::kPortable));
  }
  values[1000] = std::numeric_limits<float>::infinity();
  EXPECT_FALSE(std::isfinite(sum_of_squares({values.data()}, 1001)));
}

}  // namespace
}  // namespace ripstop
