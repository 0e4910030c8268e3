#include "coordinator/balancer.h"

#include <gmock/gmock.h>

namespace ripstop {
namespace {

using testing::ElementsAre;

/// Runs steps of 8 engines, of which one takes workers 1 and 2 these times. Returns the last
/// shares.
std::vector<std::uint32_t> run(Balancer& balancer, int steps, std::array<double, 2> times_s) {
  const std::array<WorkerId, 2> members{1, 2};
  std::vector<std::uint32_t> counts;
  while (steps-- > 0) {
    counts = balancer.place_step(members, 8);
    for (std::size_t rank = 0; rank < members.size(); ++rank) {
      for (std::uint32_t i = 0; i < counts[rank]; ++i) {
        balancer.measure(members.at(rank), times_s.at(rank));
      }
    }
  }
  return counts;
}

TEST(Balancer, GivesASlowWorkerFewerEnginesUntilItRecovers) {
  Balancer balancer;
  EXPECT_THAT(run(balancer, 6, {0.1, 0.3}), ElementsAre(6, 2));
  EXPECT_THAT(run(balancer, 10, {0.1, 0.1}), ElementsAre(4, 4));
}

TEST(Balancer, IgnoresAHiccupAndASmallDifference) {
  Balancer balancer;
  run(balancer, 5, {0.1, 0.1});
  run(balancer, 1, {0.1, 0.3});
  for (int step = 0; step < 20; ++step)
    EXPECT_THAT(run(balancer, 1, {0.1, 0.12}), ElementsAre(4, 4));
}

TEST(Balancer, TriesAWorkerAgainThatWasTooSlowForAnyEngine) {
  Balancer balancer;
  EXPECT_THAT(run(balancer, 6, {0.1, 2}), ElementsAre(8, 0));
  EXPECT_THAT(run(balancer, 100, {0.1, 0.1}), ElementsAre(4, 4));
}

}  // namespace
}  // namespace ripstop
