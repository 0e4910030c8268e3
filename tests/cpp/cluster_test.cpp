// Who may go on after a cut, and who then leads.
#include <gmock/gmock.h>

#include "base/file_system.h"
#include "cluster/election.h"
#include "cluster/event_log.h"
#include "cluster/hosts_file.h"
#include "scratch_directory.h"

namespace ripstop {
namespace {

using testing::Contains;
using testing::ElementsAre;
using testing::IsEmpty;
using Role = Standing::Role;
using Loss = Peer::Loss::Kind;

Address address_of(HostId host) {
  return {"10.0.0." + std::to_string(host), 7000};
}

/// Hosts 1 to `count`, with 1 in the chair.
Roll roll_of(HostId count) {
  Roll roll{.chair = 1};
  for (HostId host = 1; host <= count; ++host) roll.hosts.push_back({host, "", address_of(host)});
  return roll;
}

TEST(Quorum, NeedsAMajorityOrHalfWithTheChair) {
  EXPECT_TRUE(roll_of(3).has_quorum({2, 3}, {}));
  EXPECT_FALSE(roll_of(3).has_quorum({1}, {}));
  EXPECT_TRUE(roll_of(4).has_quorum({1, 4}, {}));
  EXPECT_FALSE(roll_of(4).has_quorum({2, 3}, {}));
  EXPECT_FALSE(roll_of(3).has_quorum({2, 8, 9}, {})) << "hosts outside the roll have no vote";
}

TEST(Quorum, DoesNotCountTheDead) {
  EXPECT_TRUE(roll_of(2).has_quorum({2}, {1}));
  EXPECT_TRUE(roll_of(3).has_quorum({1}, {3}));
  EXPECT_FALSE(roll_of(3).has_quorum({2}, {1})) << "the other half may be alive";
}

TEST(Quorum, NoCutLeavesItOnBothSides) {
  for (HostId count = 1; count <= 6; ++count) {
    std::uint32_t ways = 1;
    for (HostId host = 0; host < count; ++host) ways *= 3;
    for (std::uint32_t way = 0; way < ways; ++way) {
      std::array<std::set<HostId>, 3> parts;  // One side, the other, and the dead.
      for (std::uint32_t host = 1, rest = way; host <= count; ++host, rest /= 3) {
        parts.at(rest % 3).insert(host);
      }
      if (parts[0].empty() || parts[1].empty()) continue;
      EXPECT_FALSE(roll_of(count).has_quorum(parts[0], parts[2]) &&
                   roll_of(count).has_quorum(parts[1], parts[2]));
    }
  }
}

TEST(Quorum, AChairCannotDropHostsOneByOneUnconfirmed) {
  EXPECT_TRUE(Charter{.roll = roll_of(2)}.has_quorum({1}));
  EXPECT_FALSE((Charter{.roll = roll_of(2), .earlier = roll_of(3)}.has_quorum({1})));
}

class Election : public testing::Test {
 protected:
  [[nodiscard]] Standing standing(HostId host, Role role, std::uint64_t changes = 5) const {
    return {host, role, "job", charter.launch, 0, changes, charter.roll};
  }
  void answers(const Standing& answer) { findings[address_of(answer.id)] = Finding{answer}; }
  void fails(HostId host, Loss kind) { findings[address_of(host)] = Finding{.loss = {kind}}; }
  Choice choice_of(HostId host, bool benched = false) {
    return choose(standing(host, Role::kSeeking), charter, findings, benched);
  }

  Charter charter{.launch = 7, .roll = roll_of(3)};
  Findings findings;
};

TEST_F(Election, TheHostThatKnowsMostStands) {
  fails(1, Loss::kCut);
  answers(standing(2, Role::kSeeking, 6));
  EXPECT_EQ(choice_of(3).follow.value().id, 2);
  answers(standing(2, Role::kSeeking, 4));
  EXPECT_TRUE(choice_of(3).stand);
  EXPECT_THAT(choice_of(3).dead, IsEmpty());
}

TEST_F(Election, ALeadingChairIsFollowedWhateverItKnows) {
  answers(standing(1, Role::kLeading, 0));
  answers(standing(2, Role::kSeeking, 9));
  EXPECT_EQ(choice_of(3).follow.value().id, 1);
}

TEST_F(Election, AFollowerPointsToItsChair) {
  Standing follower = standing(2, Role::kFollowing);
  follower.roll = {{{9, "", address_of(9)}}, 9};
  answers(follower);
  EXPECT_THAT(choice_of(3).leads, Contains(address_of(9)));
}

TEST_F(Election, AHostIsDeadIfNothingOrSomethingElseListensInItsPlace) {
  fails(1, Loss::kDead);
  findings[address_of(2)] = Finding{Standing{.id = 22}};
  EXPECT_THAT(choice_of(3).dead, ElementsAre(1, 2));
}

TEST_F(Election, AnotherJobIsNotJoined) {
  Standing other = standing(1, Role::kLeading);
  other.job = "other";
  answers(other);
  EXPECT_FALSE(choice_of(3).follow);
  EXPECT_FALSE(choice_of(3).job_is_alive);
}

TEST_F(Election, ABenchedHostWaitsUntilItReachesAll) {
  answers(standing(1, Role::kLeading));
  fails(2, Loss::kCut);
  EXPECT_FALSE(choice_of(3, true).follow);
  EXPECT_FALSE(choice_of(3, true).stand);
  answers(standing(2, Role::kFollowing));
  EXPECT_TRUE(choice_of(3, true).follow);
}

TEST(HostsFile, ReadsWhatWasWrittenAndTakesDamageForNothing) {
  const ScratchDirectory scratch;
  const auto write = [&](std::string_view text) {
    FileSystem().write(scratch.path() / kHostsFileName, bytes_of(text));
  };
  const std::string text = write_hosts_file({"job", 2, roll_of(2).hosts});
  write(text);
  EXPECT_EQ(write_hosts_file(read_hosts_file(scratch.path())), text);
  write(text.substr(0, 40));
  EXPECT_THAT(read_hosts_file(scratch.path()).hosts, IsEmpty());
}

TEST(EventLog, HandsOnTheJobsEventsButNotAHostsOwn) {
  const ScratchDirectory scratch;
  const std::string later = event_line(3.5, "step", {{"metrics", {{"seen_by", 1}}}});
  EventLog log(scratch.path());
  log.append(event_line(1.5, "start", {}));
  log.append(event_line(9.5, "pause", {{"seen_by", "a"}}));
  log.append(later);
  log.append(event_line(0.5, "done", {{"seen_by", "a"}}));
  EXPECT_EQ(read_events_after(scratch.path(), 1.5), later + "\n");
  EXPECT_EQ(last_event_time(scratch.path()), 3.5);
  EXPECT_GT(time_after(4e9), 4e9) << "times rise even if the clock is behind";
}

}  // namespace
}  // namespace ripstop
