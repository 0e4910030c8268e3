#include <algorithm>
#include <array>
#include <numeric>
#include <set>
#include <vector>

#include <gmock/gmock.h>

#include "plan/loss_scale.h"
#include "plan/placement.h"
#include "plan/sample_order.h"
#include "plan/seeds.h"
#include "plan/turns.h"

namespace ripstop {
namespace {

using testing::ElementsAre;
using Indices = std::vector<std::uint64_t>;

Indices samples_of_epoch(const SampleOrder& order, std::uint64_t epoch) {
  Indices all;
  for (Cursor cursor{.epoch = epoch}; cursor.epoch == epoch; cursor = order.after(cursor)) {
    const std::size_t before = all.size();
    for (std::uint32_t engine = 0; engine < order.engines; ++engine) {
      const Indices batch = order.batch(cursor, engine);
      EXPECT_EQ(batch.empty(), engine >= order.engines_at(cursor));
      all.insert(all.end(), batch.begin(), batch.end());
    }
    EXPECT_EQ(all.size() - before, order.samples_at(cursor));
  }
  return all;
}

// A change to any of these changes every job's result, and that of every resume.
TEST(Plan, SeedsAndOrderNeverChange) {
  EXPECT_EQ(derive_seed(1, SeedUse::kOrder, 2, 3), 0xc65ce994bdf53740U);
  EXPECT_EQ(derive_seed(1, SeedUse::kLoad, 2, 3), 0x6b360221edd5a20aU);
  EXPECT_EQ(derive_seed(1, SeedUse::kCompute, 2, 3), 0xc05d562fb03cf199U);
  EXPECT_EQ(derive_seed(1, SeedUse::kBeforeBatches, 2, 3), 0xd0041a9dee9f104cU);
  EXPECT_EQ(derive_seed(1, SeedUse::kUpdate, 2, 3), 0x43bfcacbfa1d6fe6U);
  EXPECT_EQ(derive_seed(1, SeedUse::kAfterCall, 2, 3), 0x10c1ab01ee71e5a5U);
  EXPECT_EQ(derive_seed(1, SeedUse::kEvaluateLoad, 2, 3), 0xfd491dddf0d22fa8U);
  EXPECT_EQ(derive_seed(1, SeedUse::kEvaluateCompute, 2, 3), 0xf554219ef4e03437U);
  const SampleOrder order{.samples = 60000, .batch_size = 4, .engines = 8, .shuffle = true};
  EXPECT_THAT(order.batch({}, 0), ElementsAre(26756, 10270, 36998, 31400));
  EXPECT_THAT(order.batch({.epoch = 1, .step_in_epoch = 2}, 3),
              ElementsAre(18799, 43486, 21723, 9957));
}

TEST(Seeds, DifferForEveryUseStepAndEngine) {
  std::set<std::uint64_t> seeds;
  for (const std::uint64_t job_seed : {0, 1, 2}) {
    for (const SeedUse use : {SeedUse::kOrder, SeedUse::kLoad, SeedUse::kCompute}) {
      for (std::uint64_t i = 0; i < 1024; ++i)
        seeds.insert(derive_seed(job_seed, use, i / 32, i % 32));
    }
  }
  EXPECT_EQ(seeds.size(), 3U * 3 * 1024);
}

TEST(SampleOrder, UsesEachSampleOncePerEpoch) {
  for (const std::uint64_t samples : {1, 2, 23, 24, 256, 257, 1009, 4097}) {
    Indices expected(samples);
    std::iota(expected.begin(), expected.end(), 0);
    for (const std::uint32_t engines : {1, 7, 8, 100}) {
      SampleOrder order{.samples = samples, .batch_size = 3, .engines = engines};
      EXPECT_EQ(samples_of_epoch(order, 1), expected);
      order.shuffle = true;
      Indices shuffled = samples_of_epoch(order, 1);
      std::ranges::sort(shuffled);
      EXPECT_EQ(shuffled, expected);
    }
  }
}

TEST(SampleOrder, DependsOnTheSeedAndEpochButNotOnTheBatching) {
  const SampleOrder order{.samples = 101, .batch_size = 4, .engines = 2, .shuffle = true};
  const Indices first = samples_of_epoch(order, 0);
  EXPECT_NE(samples_of_epoch(order, 1), first);
  EXPECT_NE(samples_of_epoch({.samples = 101, .shuffle = true, .seed = 1}, 0), first);
  EXPECT_EQ(samples_of_epoch({.samples = 101, .shuffle = true}, 0), first);
}

TEST(SampleOrder, DropsOnlyAShortLastStep) {
  SampleOrder order{.samples = 23, .batch_size = 4, .engines = 2, .drop_last = true};
  EXPECT_EQ(samples_of_epoch(order, 0).size(), 16U);
  order.samples = 24;
  EXPECT_EQ(samples_of_epoch(order, 0).size(), 24U);
  order.samples = 7;
  EXPECT_EQ(order.steps_per_epoch(), 0U);
}

TEST(SampleOrder, ShufflesATinyDataSetEvenly) {
  std::array<int, 25> pairs{};
  for (std::uint64_t seed = 0; seed < 10000; ++seed) {
    ++pairs.at((permute(0, 5, mix(seed)) * 5) + permute(1, 5, mix(seed)));
  }
  for (std::size_t i = 0; i < pairs.size(); ++i) {
    EXPECT_NEAR(pairs[i], i / 5 == i % 5 ? 0 : 500, 100);  // Over four standard deviations.
  }
}

TEST(Turns, AShortStepLeavesEveryRankALastBatch) {
  const Turns ragged{.samples = 25, .ranks = 3, .batch_size = 4};
  EXPECT_EQ(ragged.short_step(), 1U);
  EXPECT_THAT((Indices{ragged.taken(0), ragged.taken(1), ragged.taken(2)}), ElementsAre(0, 4, 6));
  EXPECT_FALSE((Turns{27, 3, 4}.is_ragged()));
  EXPECT_EQ((Turns{2, 3, 4}.short_step()), std::nullopt);
  EXPECT_EQ((Turns{25, 3, 1}.short_step()), std::nullopt);
}

TEST(LossScale, FallsAtAnOverflowAndRisesAfterAWindowWithinItsBounds) {
  using testing::Pair;
  const LossScaleRule rule{.factor = 4, .window = 3, .least = 2, .most = 100};
  EXPECT_THAT(rule.next(16, 1, false), Pair(16, 2));
  EXPECT_THAT(rule.next(16, 2, false), Pair(64, 0));
  EXPECT_THAT(rule.next(64, 2, false), Pair(100, 0));
  EXPECT_THAT(rule.next(16, 2, true), Pair(4, 0));
  EXPECT_THAT(rule.next(4, 0, true), Pair(2, 0));
}

TEST(Placement, SharesAreContiguousAndEven) {
  for (std::uint32_t size = 0; size <= 20; ++size) {
    for (std::uint32_t workers = 1; workers <= 24; ++workers) {
      std::uint32_t next = 3;
      for (std::uint32_t rank = 0; rank < workers; ++rank) {
        const EngineRange share = share_of({3, 3 + size}, rank, workers);
        ASSERT_EQ(share.begin, next);
        ASSERT_LE(share.size() - (size / workers), 1U);
        next = share.end;
      }
      ASSERT_EQ(next, 3 + size);
    }
  }
}

TEST(Placement, CutsARangeIntoTheFewestWholeSubtrees) {
  using Range = EngineRange;
  EXPECT_THAT(subtrees_of({0, 7}, 7), ElementsAre(Range{0, 7}));
  EXPECT_THAT(subtrees_of({0, 7}, 8), ElementsAre(Range{0, 4}, Range{4, 6}, Range{6, 7}));
  EXPECT_THAT(subtrees_of({3, 12}, 12), ElementsAre(Range{3, 4}, Range{4, 8}, Range{8, 12}));
  EXPECT_THAT(subtrees_of({5, 5}, 8), ElementsAre());
}

}  // namespace
}  // namespace ripstop
