#include <csignal>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "base/overloaded.h"
#include "launch/crew.h"
#include "launch/supervisor.h"

namespace ripstop::launch {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::Pair;

/// A supervisor, and what it has told its nodes and ranks. Worker n has the link 100 + n.
class Scene {
 public:
  explicit Scene(const Policy& policy)
      : supervisor(Supervisor::create(
            policy, {.send = [this](LinkId link, const ToClient& message) { note(link, message); },
                     .hang_up = [](LinkId /*link*/) {},
                     .say = [this](const std::string& text) { said.push_back(text); }})) {}

  void enlist(LinkId link, std::uint32_t slots) {
    live_.insert(link);
    supervisor->receive(link, Enlist{.name = std::to_string(link), .slots = slots});
  }
  void fall_silent(LinkId link) { live_.erase(link); }
  void hear(const ToServer& message) { supervisor->receive(1, message); }
  void arrive(WorkerId worker) {
    live_.insert(100 + worker);
    supervisor->receive(100 + worker, Arrive{.id = worker});
  }
  void sync(WorkerId worker) { supervisor->receive(100 + worker, Synced{}); }
  void pass(Millis time) {
    for (; time > Millis{0}; time -= kTick) {
      for (const LinkId link : live_) supervisor->receive(link, Beat{});
      supervisor->tick(kTick);
    }
  }

  std::unique_ptr<Supervisor> supervisor;
  std::vector<std::string> said;
  std::map<WorkerId, Start> started;
  std::map<WorkerId, int> signals;
  std::map<WorkerId, std::uint32_t> ranks, local_ranks;
  std::set<WorkerId> told_of_change, alarmed, unwanted;

 private:
  void note(LinkId link, const ToClient& message) {
    const auto worker = static_cast<WorkerId>(link - 100);
    std::visit(Overloaded{[&](const Start& order) { started[order.worker] = order; },
                          [&](const Signal& order) { signals[order.worker] = order.number; },
                          [&](const Seated& seated) {
                            ranks[worker] = seated.place.rank;
                            local_ranks[worker] = seated.place.local_rank;
                          },
                          [&](const Changed&) { told_of_change.insert(worker); },
                          [&](const Alarm&) { alarmed.insert(worker); },
                          [&](const Unwanted&) { unwanted.insert(worker); }, [](const auto&) {}},
               message);
  }

  std::set<LinkId> live_;
};

TEST(Launch, AnEchoAloneStopsTheRanksAfterAWhile) {
  Scene scene({});
  scene.enlist(1, 2);
  scene.hear(Raised{1, "OSError: Broken pipe\n"});
  scene.hear(Exited{.worker = 1, .status = 1});
  EXPECT_THAT(scene.signals, IsEmpty());
  scene.pass(Millis(3'000));
  EXPECT_THAT(scene.signals, ElementsAre(Pair(2, SIGTERM)));
  scene.pass(Millis(5'000));
  EXPECT_THAT(scene.signals, ElementsAre(Pair(2, SIGKILL)));
  scene.hear(Exited{.worker = 2, .signal = SIGKILL});
  EXPECT_THAT(scene.said, ElementsAre("rank 0 failed:\nOSError: Broken pipe"));
  EXPECT_EQ(scene.supervisor->status(), 1);
}

TEST(Launch, AKillThatIsReportedLateIsStillTheCause) {
  Scene scene({});
  scene.enlist(1, 2);
  scene.hear(Raised{1, "an echo in unknown words"});
  scene.hear(Exited{.worker = 2, .signal = SIGKILL});
  scene.hear(Exited{.worker = 1, .status = 1});
  EXPECT_THAT(scene.said, ElementsAre("rank 1 was killed by SIGKILL."));
  EXPECT_EQ(scene.supervisor->status(), 128 + SIGKILL);
}

TEST(Launch, ASignalWhileRanksStopDoesNotHideTheCause) {
  Scene scene({});
  scene.enlist(1, 2);
  scene.hear(Raised{1, "ValueError"});
  scene.supervisor->interrupt(SIGINT);
  EXPECT_THAT(scene.said, ElementsAre("rank 0 failed:\nValueError", "stopped by SIGINT."));
}

TEST(Launch, AProcessThatCannotDieDoesNotHoldTheJob) {
  Scene scene({});
  scene.enlist(1, 1);
  scene.supervisor->interrupt(SIGTERM);
  scene.pass(Millis(60'000));
  EXPECT_EQ(scene.supervisor->status(), 128 + SIGTERM);
}

TEST(Launch, WithARangeOfHostsANewcomerCostsNoRestartAndASilentHostCostsOne) {
  Scene scene({.min_hosts = 1, .max_hosts = 2, .max_restarts = 1});
  scene.enlist(1, 1);
  EXPECT_THAT(scene.started, IsEmpty());
  scene.pass(Millis(5'000));
  EXPECT_EQ(scene.started.at(1).place.size, 1);

  scene.enlist(2, 2);
  scene.hear(Exited{.worker = 1, .signal = SIGTERM});
  EXPECT_EQ(scene.started.at(4).place.size, 3);
  EXPECT_EQ(scene.started.at(4).restarts, 0);

  scene.fall_silent(2);
  scene.pass(Millis(30'100));
  scene.hear(Exited{.worker = 2, .signal = SIGTERM});
  scene.pass(Millis(5'000));
  EXPECT_THAT(scene.said.at(1), HasSubstr("rank 1 was lost with 2, which has fallen silent"));
  EXPECT_EQ(scene.started.at(5).place.size, 1);
  EXPECT_EQ(scene.started.at(5).restarts, 1);
}

/// Workers 1 and 2 train on the hosts 1 and 2.
void begin_elastic(Scene& scene) {
  scene.supervisor->offer({{"1", 1}, {"2", 1}});
  scene.enlist(1, 1);
  scene.enlist(2, 1);
  for (const WorkerId worker : {1U, 2U}) scene.arrive(worker);
  for (const WorkerId worker : {1U, 2U}) scene.sync(worker);
  EXPECT_THAT(scene.ranks, ElementsAre(Pair(1, 0), Pair(2, 1)));
}

TEST(Launch, MembersTrainOnUntilANewcomerWaitsAndOneWithTheStateIsRankZero) {
  Scene scene({.elastic = true, .first_workers = 2});
  begin_elastic(scene);
  scene.hear(Exited{.worker = 1, .signal = SIGKILL});
  scene.arrive(2);
  scene.pass(Millis(1'000));
  EXPECT_THAT(scene.told_of_change, IsEmpty());
  scene.arrive(3);
  EXPECT_THAT(scene.told_of_change, ElementsAre(2));
  scene.arrive(2);
  EXPECT_EQ(scene.ranks.at(2), 0);
  EXPECT_EQ(scene.ranks.at(3), 1);
}

TEST(Launch, SurvivorsKeepTheirLocalRanksAndANewcomerTakesTheFreeOne) {
  Scene scene({.elastic = true, .first_workers = 3});
  scene.enlist(1, 3);
  for (const WorkerId worker : {1U, 2U, 3U}) scene.arrive(worker);
  for (const WorkerId worker : {1U, 2U, 3U}) scene.sync(worker);
  scene.hear(Exited{.worker = 2, .signal = SIGKILL});
  EXPECT_EQ(scene.started.at(4).place.local_rank, 1);
  for (const WorkerId worker : {4U, 1U, 3U}) scene.arrive(worker);
  EXPECT_EQ(scene.ranks.at(3), 1);
  EXPECT_THAT(scene.local_ranks, ElementsAre(Pair(1, 0), Pair(2, 1), Pair(3, 2), Pair(4, 1)));
}

TEST(Launch, ASpareHostMakesUpForARetiredSlot) {
  Scene scene({.elastic = true, .first_workers = 2, .min_workers = 2, .max_workers = 2});
  begin_elastic(scene);
  scene.enlist(3, 1);
  EXPECT_EQ(scene.started.size(), 2);
  scene.hear(Exited{.worker = 1, .status = 1});
  EXPECT_EQ(scene.started.size(), 3);
}

TEST(Launch, TheLastWorkersWithTheStateStayUntilTheyHaveHandedItOver) {
  Scene scene({.elastic = true, .discovers = true, .first_workers = 2});
  begin_elastic(scene);
  scene.supervisor->offer({{"3", 1}});
  scene.enlist(3, 1);
  EXPECT_THAT(scene.told_of_change, IsEmpty());
  for (const WorkerId worker : {3U, 1U, 2U}) scene.arrive(worker);
  EXPECT_EQ(scene.ranks.at(3), 2);
  EXPECT_THAT(scene.unwanted, IsEmpty());
  scene.sync(3);
  for (const WorkerId worker : {3U, 1U, 2U}) scene.arrive(worker);
  EXPECT_EQ(scene.ranks.at(3), 0);
  EXPECT_THAT(scene.unwanted, ElementsAre(1, 2));
}

TEST(Launch, SurvivorsHearOfAVanishedHostAndWaitOnlySoLongForAnother) {
  Scene scene({.elastic = true, .discovers = true, .first_workers = 2, .min_workers = 2});
  begin_elastic(scene);
  scene.fall_silent(102);
  scene.pass(kTick);
  scene.fall_silent(2);
  scene.pass(Millis(30'100));
  EXPECT_TRUE(scene.alarmed.contains(1));
  scene.arrive(1);
  scene.pass(Millis(600'100));
  EXPECT_THAT(scene.said.back(), HasSubstr("only 1 of 2 workers are there after 600 s"));
  EXPECT_EQ(scene.signals.at(1), SIGTERM);
}

TEST(Launch, AMemberThatDoesNotComeToTheNextMeetingIsKilled) {
  Scene scene({.elastic = true, .first_workers = 2});
  begin_elastic(scene);
  scene.arrive(2);
  scene.pass(Millis(600'100));
  EXPECT_THAT(scene.signals, ElementsAre(Pair(1, SIGKILL)));
  EXPECT_EQ(scene.ranks.at(2), 0);
}

TEST(Launch, AFailureAtTheScriptsEndFailsAnElasticJob) {
  Scene scene({.elastic = true, .first_workers = 2});
  begin_elastic(scene);
  scene.hear(Exited{.worker = 1, .status = 7});
  scene.hear(Exited{.worker = 2});
  EXPECT_EQ(scene.supervisor->status(), 7);
}

TEST(Launch, EveryLineGetsOneTag) {
  EXPECT_EQ(tagged("a\r\n\nb\rc\n\rd", "> "), "> a\r\n> \n> b\r> c\n\r> d");
}

}  // namespace
}  // namespace ripstop::launch
