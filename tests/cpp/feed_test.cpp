#include "worker/feed.h"

#include <gmock/gmock.h>

#include "ripstop/errors.h"

namespace ripstop {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::Optional;
using testing::ThrowsMessage;

/// A sampler with a generator of its own: each draw differs from the last.
StepsOptions counting_sampler(std::uint64_t& draws) {
  return {.data = {100, 1}, .epochs = 3, .draw = [&](std::uint64_t, std::uint64_t) {
            const std::uint64_t base = 10 * draws++;
            return Draw{{base, base + 1, base + 2, base + 3, base + 4}, {1, 3, 5}};
          }};
}

void hand_over(const Feed& from, Feed& to, const Cursor& at) {
  Snapshot snapshot;
  from.add_to(snapshot, at);
  to.take_from(snapshot);
  EXPECT_THAT(snapshot.tensors, IsEmpty());
  EXPECT_THAT(snapshot.fields, IsEmpty());
}

TEST(Feed, DealsADrawsBatchesToTheEngines) {
  std::uint64_t draws = 0;
  Feed feed({.engines = 2});
  feed.open(counting_sampler(draws), {});
  feed.prepare({});
  EXPECT_THAT(feed.end_step(), Optional(6));
  EXPECT_EQ(feed.samples_at({}), 3U);
  EXPECT_THAT(feed.batch({}, 1).samples, ElementsAre(1, 2));
  const Cursor second = feed.commit({}, {});
  EXPECT_EQ(feed.engines_at(second), 1U);
  EXPECT_THAT(feed.batch(second, 0).samples, ElementsAre(3, 4));
  EXPECT_EQ(feed.commit(second, {}), (Cursor{2, 1, 0}));
}

TEST(Feed, AJoinerGetsTheEpochsDrawAndCatchesUpWithTheSampler) {
  std::uint64_t first_draws = 0;
  std::uint64_t joiner_draws = 5;  // As if its weights had changed since the epoch began.
  Feed first({.engines = 2});
  Feed joiner({.engines = 2});
  first.open(counting_sampler(first_draws), {});
  joiner.open(counting_sampler(joiner_draws), {});
  first.prepare({2, 1, 0});
  hand_over(first, joiner, {3, 1, 1});
  joiner.prepare({3, 1, 1});
  EXPECT_THAT(joiner.batch({3, 1, 1}, 0).samples, ElementsAre(13, 14));
  EXPECT_EQ(joiner_draws, 7U);
  joiner.close({6, 3, 0});
  EXPECT_EQ(joiner_draws, 8U);
}

TEST(Feed, AStreamsStepHasTheShardsThatHaveNotEnded) {
  const StepsOptions options{.data = {.streamed = true}};
  Feed feed({.engines = 3});
  feed.open(options, {});
  feed.prepare({});
  const std::vector<ShardProgress> progress{{"", 1, true}, {"a\n\"", 2}, {"b", 2}};
  const Cursor second = feed.commit({}, progress);
  EXPECT_EQ(feed.engines_at({}), 3U) << "a repeated pass must see the step as it began";
  EXPECT_FALSE(feed.end_step());

  Feed joiner({.engines = 3});
  joiner.open(options, {});
  hand_over(feed, joiner, second);
  joiner.prepare(second);
  EXPECT_EQ(joiner.engines_at(second), 2U);
  const ShardPlace place = joiner.batch(second, 0).shard.value();
  EXPECT_EQ(place.shard, 1U);
  EXPECT_EQ(place.shards, 3U);
  EXPECT_EQ(place.position, "a\n\"");
  const std::vector<ShardProgress> ends(2, {"", 1, true});
  EXPECT_TRUE(joiner.exhausted_at(joiner.commit(second, ends)));
}

TEST(Feed, TheCallEndsAtTheNearerLimit) {
  const auto end_step = [](std::uint64_t epochs, std::uint64_t max_steps) {
    Feed feed({});
    feed.open({.data = {12, 1},
               .epochs = epochs,
               .max_steps = max_steps,
               .engines = [](std::uint64_t epoch) { return epoch == 1 ? 2U : 6U; }},
              {100, 1, 0});
    return feed.end_step();
  };
  EXPECT_THAT(end_step(3, kNoLimit), Optional(110));
  EXPECT_THAT(end_step(3, 7), Optional(107));
  EXPECT_THAT(end_step(kNoLimit, 1'000'000), Optional(1'000'100));
  EXPECT_FALSE(end_step(kNoLimit, kNoLimit));
}

TEST(Feed, RefusesADrawBeyondTheData) {
  std::uint64_t draws = 10;
  EXPECT_THAT([&] { Feed({}).open(counting_sampler(draws), {}); },
              ThrowsMessage<UsageError>(HasSubstr("index 104")));
}

}  // namespace
}  // namespace ripstop
