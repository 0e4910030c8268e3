// Schedules and cuts.
#include <algorithm>
#include <random>
#include <string>
#include <vector>

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "plan/partition.h"
#include "plan/schedule.h"
#include "ripstop/errors.h"

namespace ripstop {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

std::string spelt(const Lane& lane) {
  std::string text;
  for (const Action& action : lane.actions) {
    text += (action.backward ? "B" : "F") + std::to_string(action.engine);
  }
  return text;
}

std::vector<Lane> lanes_for(Schedule schedule, const std::vector<std::uint32_t>& holders,
                            std::uint32_t engines) {
  std::vector<Lane> lanes;
  const auto stages = static_cast<std::uint32_t>(holders.size());
  for (std::uint32_t stage = 0; stage < stages; ++stage) {
    for (std::uint32_t rank = 0; rank < holders[stage]; ++rank) {
      lanes.push_back(
          lane_for(schedule, stage, stages, share_of({0, engines}, rank, holders[stage])));
    }
  }
  return lanes;
}

TEST(Schedule, EachHasItsOrder) {
  EXPECT_EQ(spelt(lane_for(Schedule::kOneForwardOneBackward, 0, 2, {0, 4})), "F0F1B0F2B1F3B2B3");
  EXPECT_EQ(spelt(lane_for(Schedule::kOneForwardOneBackward, 1, 2, {2, 4})), "F2B2F3B3");
  EXPECT_EQ(spelt(lane_for(Schedule::kGPipe, 1, 2, {0, 3})), "F0F1F2B0B1B2");
  EXPECT_EQ(spelt(lane_for(Schedule::kSerial, 0, 2, {0, 2})), "F0B0F1B1");
}

TEST(Schedule, OneForwardOneBackwardIsAsShortAsGPipeWithFewerActivations) {
  const auto rehearsal = [](Schedule kind) {
    return rehearse(lanes_for(kind, {1, 1, 1}, 8), 3, 8);
  };
  EXPECT_THAT(rehearsal(Schedule::kOneForwardOneBackward).peaks, ElementsAre(3, 2, 1));
  EXPECT_THAT(rehearsal(Schedule::kGPipe).peaks, ElementsAre(8, 8, 8));
  EXPECT_THAT(rehearsal(Schedule::kSerial).peaks, ElementsAre(1, 1, 1));
  EXPECT_EQ(rehearsal(Schedule::kOneForwardOneBackward).length, 3 * (8 + 2));
  EXPECT_EQ(rehearsal(Schedule::kGPipe).length, 3 * (8 + 2));
  EXPECT_EQ(rehearsal(Schedule::kSerial).length, 3 * 8 * 3);
}

TEST(Schedule, NoneDeadlocksHoweverManyHoldEachStage) {
  for (const Schedule kind :
       {Schedule::kOneForwardOneBackward, Schedule::kGPipe, Schedule::kSerial}) {
    for (std::uint32_t code = 0; code < 256; ++code) {
      const std::vector holders{1 + (code % 4), 1 + (code / 4 % 4), 1 + (code / 16 % 4),
                                1 + (code / 64)};
      for (const std::uint32_t engines : {1U, 2U, 5U, 12U}) {
        const std::vector<Lane> lanes = lanes_for(kind, holders, engines);
        const Rehearsal rehearsal = rehearse(lanes, 4, engines);
        ASSERT_EQ(rehearsal.fault, "");
        for (std::size_t i = 0; i < lanes.size(); ++i) {
          const auto own = static_cast<std::uint32_t>(lanes[i].actions.size() / 2);
          ASSERT_EQ(rehearsal.peaks[i], most_in_flight(kind, lanes[i].stage, 4, own));
        }
      }
    }
  }
}

TEST(Schedule, TheCheckerFindsDeadlocksGapsAndRepeats) {
  const Lane serial = lane_for(Schedule::kSerial, 0, 2, {0, 2});
  const auto fault = [&](const Lane& second) {
    return rehearse(std::vector{serial, second}, 2, 2).fault;
  };
  EXPECT_EQ(fault(lane_for(Schedule::kGPipe, 1, 2, {0, 2})),
            "the backward pass of engine 0 at stage 0 would wait for ever");
  EXPECT_THAT(fault({1, {{false, 0}, {false, 0}}}), HasSubstr("is one too many"));
  EXPECT_THAT(fault({1, {{false, 7}}}), HasSubstr("is one too many"));
  EXPECT_EQ(rehearse(lanes_for(Schedule::kGPipe, {1, 1}, 2), 2, 3).fault,
            "nobody takes the forward pass of engine 2 at stage 0");
}

/// A large embedding that takes little time, and four equal blocks.
std::vector<Layer> encoder() {
  std::vector<Layer> layers{{"embedding", true, 0.1, 400, 1600, 0, 1}};
  for (const char* name : {"a", "b", "c", "d"}) layers.push_back({name, true, 1, 100, 400, 0, 1});
  return layers;
}

TEST(Partition, BalancesTimeOrMemory) {
  EXPECT_THAT(partition(encoder(), {}), ElementsAre(0, 3));
  EXPECT_THAT(partition(encoder(), {.balance = Balance::kMemory}), ElementsAre(0, 1));
}

TEST(Partition, GivesUpTimeToFitAWorkersMemory) {
  EXPECT_THAT(partition(encoder(), {.capacity_bytes = 7 * 2100}), ElementsAre(0, 2));
  EXPECT_THAT(partition(encoder(), {.capacity_bytes = 1}), ElementsAre(0, 1));
}

TEST(Partition, CutsOnlyWhereItMay) {
  std::vector<Layer> layers = encoder();
  layers[2].can_begin_stage = layers[3].can_begin_stage = false;
  EXPECT_THAT(partition(layers, {}), ElementsAre(0, 4));
  EXPECT_THAT(partition(layers, {.stages = 3}), ElementsAre(0, 1, 4));
  EXPECT_THAT([&] { partition(layers, {.stages = 4}); },
              testing::ThrowsMessage<UsageError>(HasSubstr("only 3. Use stages=3")));
}

TEST(Partition, NoOtherCutHasAFasterSlowestStage) {
  std::mt19937 random(1);  // NOLINT(cert-*,bugprone-*): the same cases in every run.
  const PartitionGoal goal{.stages = 3};
  for (int round = 0; round < 200; ++round) {
    std::vector<Layer> layers(3 + (random() % 8));
    for (Layer& layer : layers) layer.time_s = static_cast<double>(random() % 100);
    const auto slowest = [&](const std::vector<std::size_t>& firsts) {
      return std::ranges::max(summarise(layers, firsts, goal), {}, &StageSummary::time_s).time_s;
    };
    const double found = slowest(partition(layers, goal));
    for (std::size_t second = 1; second < layers.size(); ++second) {
      for (std::size_t third = second + 1; third < layers.size(); ++third) {
        ASSERT_LE(found, slowest({0, second, third}));
      }
    }
  }
}

TEST(Partition, SummarisesEachStage) {
  const std::vector<std::size_t> firsts{0, 3};
  EXPECT_THAT(summarise(encoder(), firsts, {}),
              ElementsAre(StageSummary{"embedding", "b", 3, 600, 2.1, (7 * 2400) + (2 * 3)},
                          StageSummary{"c", "d", 2, 200, 2, (7 * 800) + 2}));
}

}  // namespace
}  // namespace ripstop
