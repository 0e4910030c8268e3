#include <algorithm>
#include <cmath>
#include <fstream>
#include <limits>
#include <random>

#include <gmock/gmock.h>

#include "federated/aggregation.h"
#include "federated/update_check.h"
#include "federated_files.h"
#include "ripstop/errors.h"
#include "scratch_directory.h"

namespace ripstop::federated {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::Optional;

constexpr float kInfinity = std::numeric_limits<float>::infinity();

class Aggregate : public testing::Test {
 protected:
  ScratchDirectory scratch;
  Spool spool{scratch.path() / "spool"};
};

TEST_F(Aggregate, TheMeanAndTheMedianAreExactInAnyOrderOfArrival) {
  constexpr std::size_t kSize = 40'000;  // Several runs, and a ragged last one.
  std::mt19937 random(1);
  std::normal_distribution<float> normal;
  std::vector<std::vector<float>> nodes(40, std::vector<float>(kSize));
  std::vector<Update> updates;
  for (std::size_t n = 0; n < nodes.size(); ++n) {
    std::ranges::generate(nodes[n],
                          [&] { return std::ldexp(normal(random), static_cast<int>(n)); });
    updates.push_back(
        {std::to_string(100 + n), weights_file(spool, nodes[n]), 1.0 + static_cast<double>(n)});
  }
  std::vector<float> mean(kSize);
  std::vector<float> median(kSize);
  for (std::size_t i = 0; i < kSize; ++i) {
    std::vector<double> column;
    double sum = 0;
    for (std::size_t n = 0; n < nodes.size(); ++n) {
      sum += updates[n].weight * column.emplace_back(nodes[n][i]);
    }
    std::ranges::sort(column);
    mean[i] = static_cast<float>(sum / 820);
    median[i] = static_cast<float>((column[19] + column[20]) / 2);
  }
  std::ranges::shuffle(updates, random);
  const Files parts{{kModelPart, updates[0].file}};
  EXPECT_EQ(values_in(aggregate({{}, parts, updates}, spool).at(kModelPart)), mean);
  EXPECT_EQ(values_in(aggregate({{Method::Centre::kMedian}, parts, updates}, spool).at(kModelPart)),
            median);
}

TEST_F(Aggregate, EveryTensorKeepsItsTypeAndAStepLeavesBuffersAlone) {
  constexpr std::int64_t kHuge = (std::int64_t{1} << 60) + 1;
  const auto model = [&](float weight, std::uint16_t half, std::int64_t count, std::uint8_t flag) {
    return file_of(spool, {vector_tensor("w", DType::kFloat32, std::vector{weight}),
                           vector_tensor("mask", DType::kFloat32, std::vector{-kInfinity, weight}),
                           vector_tensor("half", DType::kBFloat16, std::vector{half}),
                           vector_tensor("count", DType::kInt64, std::vector{count}),
                           vector_tensor("table", DType::kInt64, std::vector{kHuge}),
                           vector_tensor("flag", DType::kBool, std::vector{flag})});
  };
  const Method method{.step = ServerStep{.rate = 0.5}, .parameters = {"w"}};
  const Blob result =
      aggregate({method,
                 {{kModelPart, model(0, 0, 0, 0)}},
                 {{"a", model(1, 0x3f80, 10, 0), 1}, {"b", model(5, 0x40a0, 11, 1), 3}}},
                spool)
          .at(kModelPart);
  EXPECT_THAT(values_in(result), ElementsAre(2));
  EXPECT_THAT(values_in(result, "mask"), ElementsAre(-kInfinity, 4));
  EXPECT_THAT(values_in<std::uint16_t>(result, "half"), ElementsAre(0x4080));
  EXPECT_THAT(values_in<std::int64_t>(result, "count"), ElementsAre(11));
  EXPECT_THAT(values_in<std::int64_t>(result, "table"), ElementsAre(kHuge));
  EXPECT_THAT(values_in<std::uint8_t>(result, "flag"), ElementsAre(1));
}

TEST_F(Aggregate, YogiMovesItsSecondMomentByASignAndAnOverflowIsAnError) {
  Aggregation yogi;
  yogi.method.step = {.rule = ServerStep::Rule::kYogi, .beta2 = 0.75};
  yogi.method.parameters.insert("w");
  yogi.parts[kModelPart] = weights_file(spool, {2, 2});
  yogi.parts[kSecondMomentPart] = weights_file(spool, {3, 17});
  yogi.updates.push_back({"a", weights_file(spool, {0, 0})});
  const Files parts = aggregate(yogi, spool);
  EXPECT_THAT(values_in(parts.at(kSecondMomentPart)), ElementsAre(4, 16));
  EXPECT_THAT(values_in(parts.at(kModelPart)), ElementsAre(1, 1.5));
  yogi.method.step->rate = 1e300;
  EXPECT_THROW(aggregate(yogi, spool), Error);
}

TEST_F(Aggregate, ABadUpdateIsDescribed) {
  const Blob model = weights_file(spool, {1, -kInfinity});
  const auto fault = [&](const Blob& update) { return fault_in(update, model); };
  EXPECT_EQ(fault(weights_file(spool, {2, -kInfinity})), std::nullopt);
  EXPECT_EQ(fault(weights_file(spool, {kInfinity, 0})), "has an infinity in w");
  EXPECT_EQ(fault(weights_file(spool, {0, std::nanf("")})), "has NaN in w");
  EXPECT_EQ(fault(file_of(spool, {})), "lacks the tensor w");
  EXPECT_EQ(fault(file_of(spool, {vector_tensor("w", DType::kInt32, std::vector{1, 2})})),
            "has w as I32 [2], where the model has F32 [2]");
  const Blob cut = weights_file(spool, {1, 2});
  for (std::uint64_t size = cut->size - 1; size > 0; --size) {
    std::filesystem::resize_file(cut->path, size);
    ASSERT_THAT(fault(existing_file(cut->path, 1)), Optional(HasSubstr("is malformed")));
  }
}

}  // namespace
}  // namespace ripstop::federated
