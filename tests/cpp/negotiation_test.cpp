#include "collective/named/negotiation.h"

#include <array>

#include <gmock/gmock.h>

#include "ripstop/errors.h"

namespace ripstop::named {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::ThrowsMessage;

constexpr std::array kRanks = {4, 6, 7};

Request sum(std::string name, std::vector<std::int64_t> shape = {2}) {
  return {.name = std::move(name), .tensors = {{DType::kFloat32, std::move(shape)}}};
}

Request join() {
  Request request{.kind = Kind::kJoin};
  complete(request, kRanks);
  return request;
}

class NegotiationTest : public testing::Test {
 protected:
  std::vector<Verdict> round(const std::vector<std::vector<Request>>& requests) {
    std::vector<News> news;
    for (const auto& of_rank : requests) {
      news.emplace_back();
      for (const Request& each : of_rank) news.back().push_back(negotiation.announce(each));
    }
    return negotiation.settle(std::move(news), {});
  }

  std::vector<std::string> ready(const std::vector<std::vector<Request>>& requests) {
    std::vector<std::string> labels;
    for (const Verdict& each : round(requests)) labels.push_back(each.request().label());
    return labels;
  }

  Verdict all(const Request& request) { return round({{request}, {request}, {request}}).at(0); }

  std::string objection(const Request& odd, const Request& usual) {
    return round({{usual}, {odd}, {usual}}).at(0).objection;
  }

  Negotiation negotiation{{kRanks.begin(), kRanks.end()}, 2};
};

TEST_F(NegotiationTest, AnOperationIsReadyWhenItsLastRankComes) {
  EXPECT_THAT(ready({{sum("a"), sum("b")}, {sum("b")}, {sum("a")}}), IsEmpty());
  EXPECT_THAT(negotiation.attendance("a").present, ElementsAre(4, 7));
  EXPECT_THAT(negotiation.attendance("a").missing, ElementsAre(6));
  EXPECT_THAT(ready({{}, {}, {sum("b")}}), ElementsAre("allreduce 'b'"));
  EXPECT_THAT(ready({{}, {sum("a")}, {}}), ElementsAre("allreduce 'a'"));
  EXPECT_THAT(negotiation.attendance("a").missing, IsEmpty());
}

TEST_F(NegotiationTest, UnnamedOperationsMatchInOrder) {
  const std::vector both = {sum("", {1}), sum("", {2})};
  EXPECT_EQ(round({both, both, {both[0]}}).at(0).request(), both[0]);
  EXPECT_EQ(round({{}, {}, {both[1]}}).at(0).request(), both[1]);
}

TEST_F(NegotiationTest, ARepeatedRequestIsOnlyASlot) {
  EXPECT_FALSE(all(sum("a")).cached);
  EXPECT_TRUE(std::holds_alternative<std::uint32_t>(negotiation.announce(sum("a"))));
  EXPECT_TRUE(all(sum("a")).cached);
  EXPECT_FALSE(all(sum("a", {3})).cached);
  EXPECT_THAT(objection(sum("a", {3}), sum("a")), HasSubstr("[3] on rank 6"));
}

TEST_F(NegotiationTest, AnEvictionSparesRequestsThatWereAnnouncedBefore) {
  all(sum("a"));
  const std::vector others = {sum("b"), sum("c"), sum("d")};
  round({{others[0], others[1], others[2], sum("a")}, others, others});
  EXPECT_TRUE(std::holds_alternative<Request>(negotiation.announce(sum("a"))));
  const Verdict late = round({{}, {sum("a")}, {sum("a")}}).at(0);
  EXPECT_EQ(*late.requests[0], sum("a"));
  EXPECT_THAT(late.objection, IsEmpty());
}

TEST_F(NegotiationTest, AJoinReleasesWhatWaitedForThatRank) {
  EXPECT_THAT(ready({{sum("a")}, {join()}, {}}), IsEmpty());
  EXPECT_THAT(ready({{}, {}, {join()}}), ElementsAre("allreduce 'a'"));
  const std::vector<Verdict> verdicts = round({{sum("b"), join()}, {}, {}});
  ASSERT_EQ(verdicts.size(), 2);
  EXPECT_EQ(verdicts[1].request().kind, Kind::kJoin);
  EXPECT_EQ(verdicts[1].last, 0);
  EXPECT_THAT(ready({{sum("a")}, {}, {}}), IsEmpty());
}

TEST_F(NegotiationTest, ADisagreementNamesEachSide) {
  EXPECT_EQ(objection(sum("x", {2, 3}), sum("x")),
            "the ranks disagree on the shape: [2] on ranks 4, 7; [2, 3] on rank 6.");
  Request odd = sum("x");
  odd.tensors[0].dtype = DType::kInt32;
  EXPECT_THAT(objection(odd, sum("x")), HasSubstr("the type: F32 on ranks 4, 7; I32 on rank 6"));
  odd.tensors.push_back(odd.tensors[0]);
  EXPECT_THAT(objection(sum("x"), odd), HasSubstr("the number of tensors: 2 on ranks 4, 7; 1 on"));
  odd.kind = Kind::kAllGather;
  EXPECT_THAT(objection(odd, sum("x")), HasSubstr("allreduce on ranks 4, 7; allgather on rank 6"));
}

TEST(RequestTest, WhatNoOtherRankCouldMendIsRefusedAtOnce) {
  const auto refused = [](Request request, const char* text) {
    EXPECT_THAT([&] { complete(request, kRanks); }, ThrowsMessage<UsageError>(HasSubstr(text)));
  };
  const std::vector<Layout> rows = {{DType::kInt32, {4}}};
  refused({.kind = Kind::kBroadcast, .tensors = rows, .root = 5}, "one of [4, 6, 7], but is 5");
  refused({.kind = Kind::kAllToAll, .tensors = rows}, "4 rows do not divide among 3");
  refused({.kind = Kind::kAllToAll, .tensors = rows, .splits = {2, 2, 1}}, "but is [2, 2, 1]");
  refused({.tensors = rows, .reduction = Reduction::kAdasum}, "Adasum is not defined");
}

}  // namespace
}  // namespace ripstop::named
