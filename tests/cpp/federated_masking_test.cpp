// Seeded properties of secret sharing, masks and the fixed-point encoding.
#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

#include <gmock/gmock.h>

#include "federated/secure/masking.h"
#include "federated/secure/shamir.h"
#include "federated_files.h"
#include "ripstop/errors.h"
#include "scratch_directory.h"

namespace ripstop::federated {
namespace {

bool recovers(const Secret& secret, const std::vector<Share>& shares,
              std::span<const std::size_t> holders) {
  std::vector<Share> chosen;
  for (const std::size_t holder : holders) chosen.push_back(Share::from(shares[holder].bytes()));
  try {
    return Recovery(holders)(chosen).bytes == secret.bytes;
  } catch (const FormatError&) {
    return false;
  }
}

TEST(Sharing, AnyThresholdOfSharesGivesTheSecretAndOneFewerDoesNot) {
  for (std::uint64_t seed = 0; seed < 200; ++seed) {
    std::mt19937_64 random(seed);
    std::vector<std::size_t> holders(seed == 0 ? 1000 : 2 + (random() % 40));
    std::iota(holders.begin(), holders.end(), 0);
    std::ranges::shuffle(holders, random);
    const std::size_t threshold = 2 + (random() % (holders.size() - 1));
    Secret secret;
    for (unsigned char& byte : secret.bytes) byte = seed % 10 < 2 ? 255 * (seed % 2) : random();
    const std::vector<Share> shares = split(secret, holders.size(), threshold);
    EXPECT_TRUE(recovers(secret, shares, std::span(holders).first(threshold))) << seed;
    EXPECT_TRUE(recovers(secret, shares, holders)) << seed;
    EXPECT_FALSE(recovers(secret, shares, std::span(holders).first(threshold - 1))) << seed;
  }
}

TEST(Sharing, AShareOfTheWrongLengthOrOutsideTheFieldIsRefused) {
  EXPECT_THROW(Share::from(std::string(Share::kBytes - 1, '\0')), FormatError);
  EXPECT_THROW(Share::from(std::string(Share::kBytes, '\xff')), FormatError);
}

TEST(Masks, AreAes256InCounterModeHoweverTheyAreCut) {
  const Masks masks{{Secret()}};
  std::vector<std::uint64_t> whole(1001);
  apply_masks(masks, 0, whole);
  EXPECT_EQ(whole[0], 0x898940a278c095dc);  // The block of zeros, under the key of zeros.
  std::vector<std::uint64_t> cut(whole.size());
  for (std::size_t at = 0; at < cut.size(); at += 7) {
    apply_masks(masks, at, std::span(cut).subspan(at, 7));
  }
  EXPECT_EQ(cut, whole);
  apply_masks({{Secret(), true}}, 0, whole);
  EXPECT_THAT(whole, testing::Each(0));
}

TEST(Masks, AKeyOfSmallOrderIsRefused) {
  EXPECT_THROW(agree(Secret::draw(), std::string(32, '\0'), "x"), FormatError);
  EXPECT_THROW(agree(Secret::draw(), "short", "x"), FormatError);
}

class Encoding : public testing::Test {
 protected:
  [[nodiscard]] Blob doubles(const std::vector<double>& values) const {
    return file_of(spool, {vector_tensor("w", DType::kFloat64, values)});
  }

  ScratchDirectory home;
  Spool spool{home.path() / "spool"};
};

TEST_F(Encoding, TheWeightedMeanIsOffByAtMostHalfAStep) {
  for (std::uint64_t seed = 0; seed < 40; ++seed) {
    std::mt19937_64 random(seed);
    std::uniform_real_distribution<double> draw(-100, 100);
    const auto drawn = [&] {
      std::vector<double> values(seed == 0 ? 40'001 : 33);
      for (double& value : values)
        value = std::ldexp(draw(random), -static_cast<int>(random() % 30));
      return values;
    };
    const std::vector<double> start = drawn();
    const Blob model = doubles(start);
    const std::uint64_t nodes = 1 + (random() % 12);
    std::vector<long double> sums(start.size());
    long double total = 0;
    std::vector<Blob> uploads;
    Masks undoing;
    for (std::uint64_t node = 0; node < nodes; ++node) {
      const std::vector<double> own = drawn();
      const std::uint64_t weight = 1 + (random() % (seed % 2 == 0 ? 2 : 1'000'000));
      undoing.push_back({Secret::draw(), true});
      uploads.push_back(mask({doubles(own), model, weight, nodes}, {{undoing.back().key}}, spool));
      for (std::size_t i = 0; i < own.size(); ++i) sums[i] += own[i] * static_cast<double>(weight);
      total += weight;
    }
    const auto mean = values_in<double>(unmask(uploads, undoing, model, spool));
    for (std::size_t i = 0; i < mean.size(); ++i) {
      ASSERT_NEAR(mean[i], static_cast<double>(sums[i] / total), 3e-8) << seed;
    }
    undoing.pop_back();
    EXPECT_THROW(unmask(uploads, undoing, model, spool), FormatError);
  }
}

TEST_F(Encoding, AThousandNodesAtTheEdgeOfTheRangeDoNotOverflowAndOneStepMoreIsAnError) {
  constexpr std::uint64_t kThousand = 1000;
  const Blob model = doubles({0, 0});
  std::mt19937_64 random(1);
  for (const std::uint64_t weight : {1UL, 1'000'000UL, 1 + (random() % 1'000'000'000)}) {
    const double limit = 0x1p39 / static_cast<double>(kThousand * weight);
    const double edge = limit * (1 - 1e-14);
    const Summand summand{doubles({edge, -edge}), model, weight, kThousand};
    EXPECT_EQ(range_fault_in(summand), std::nullopt);
    const std::vector<Blob> uploads(kThousand, mask(summand, {}, spool));
    const auto mean = values_in<double>(unmask(uploads, {}, model, spool));
    EXPECT_NEAR(mean[0], edge, 1e-6);
    EXPECT_NEAR(mean[1], -edge, 1e-6);
    for (const double beyond : {limit, -limit, 1e300, std::nan("")}) {
      const Summand too_much{doubles({0, beyond}), model, weight, kThousand};
      EXPECT_THAT(range_fault_in(too_much).value_or(""), testing::HasSubstr("w by too much"));
      EXPECT_THROW(mask(too_much, {}, spool), UsageError);
    }
  }
}

TEST_F(Encoding, IntegersAreRoundedAndWhatNobodyChangesKeepsItsBits) {
  const std::vector<std::int64_t> id{(std::int64_t{1} << 60) + 1};
  const std::vector<float> attention{-INFINITY, -0.0F};
  const auto file = [&](std::int64_t count) {
    return file_of(spool, {vector_tensor("count", DType::kInt64, std::vector{count}),
                           vector_tensor("id", DType::kInt64, id),
                           vector_tensor("mask", DType::kFloat32, attention)});
  };
  const Blob model = file(10);
  const Blob mean = unmask({mask({file(20), model, 1, 2}, {}, spool),
                            mask({file(1'000'000'000'011), model, 2, 2}, {}, spool)},
                           {}, model, spool);
  EXPECT_EQ(values_in<std::int64_t>(mean, "count").at(0), 666'666'666'681);
  EXPECT_EQ(values_in<std::int64_t>(mean, "id"), id);
  EXPECT_EQ(values_in(mean, "mask"), attention);
}

}  // namespace
}  // namespace ripstop::federated
