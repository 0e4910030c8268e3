// The limits that only large or many inputs reach. docs/formats.md lists them.
#include <gmock/gmock.h>

#include "federated/hub/dispatcher.h"
#include "federated/link.h"
#include "federated/node/table.h"
#include "ripstop/errors.h"

namespace ripstop::federated::limits {
namespace {

/// The hub's refusal of the message, or empty.
std::string refusal_of(Dispatcher& hub, ConnectionId from, const json::object& head) {
  hub.receive(from, {head});
  for (const Effect& effect : hub.take_effects()) {
    const auto* send = std::get_if<Send>(&effect);
    if (send != nullptr && send->message.head.contains("error")) return send->message.text("error");
  }
  return "";
}

TEST(FederatedLimits, AResearcherHasSoManyExperiments) {
  Dispatcher hub;
  hub.connect(1, {"a", Role::kResearcher});
  hub.connect(2, {"ab", Role::kResearcher});
  json::object round = parse_object(R"({"type": "round", "ticket": "t", "work": {}, "least": 1,
      "trains": true, "nodes": {"n": {}}, "deadline_s": null, "patience_s": 1, "method": null,
      "parts": {"model": 1}})");
  const auto open = [&](ConnectionId from, int number) {
    round["experiment"] = std::to_string(number);
    return refusal_of(hub, from, round);
  };
  for (int n = 0; n < Dispatcher::kMostExperiments; ++n) ASSERT_EQ(open(1, n), "");
  EXPECT_THAT(open(1, Dispatcher::kMostExperiments), testing::HasSubstr("1024 experiments"));
  EXPECT_EQ(open(1, 0), "");
  EXPECT_EQ(open(2, 0), "");
}

TEST(FederatedLimits, AResearcherHasSoManyOpenQuestions) {
  Dispatcher hub;
  hub.connect(1, {"a", Role::kResearcher});
  hub.connect(2, {"n", Role::kNode});
  hub.receive(2, {parse_object(R"({"type": "hello", "tasks": {}})")});
  const json::object question =
      parse_object(R"({"type": "question", "ticket": "t", "nodes": ["n"], "question": {}})");
  for (int n = 0; n < Polls::kMostOpen; ++n) ASSERT_EQ(refusal_of(hub, 1, question), "");
  EXPECT_THAT(refusal_of(hub, 1, question), testing::HasSubstr("too many of its questions"));
  hub.advance(Polls::kAnswerTime);
  EXPECT_EQ(refusal_of(hub, 1, question), "");
}

TEST(FederatedLimits, ALinkThatIsNotReadCloses) {
  EventLoop loop;
  std::optional<WebSocket::Closure> closure;
  Link link(loop, nullptr, [](const WebSocket::Events&) { return nullptr; },
            {.closed = [&](const WebSocket::Closure& why) { closure = why; }});
  const Message message{{{"text", std::string(Link::kMostUnsentBytes / 32, 'x')}}};
  for (int n = 0; n < 33; ++n) link.send(message);
  EXPECT_EQ(link.backlog(), 31U);
  loop.post([&] { loop.stop(); });
  loop.run();
  ASSERT_TRUE(closure);
  EXPECT_EQ(closure->reason, "it does not read what it is sent");
  EXPECT_FALSE(closure->refused);
}

std::string times(std::size_t count, std::string_view text) {
  std::string all;
  while (count-- > 0) all += text;
  return all;
}

TEST(FederatedLimits, ShortRowsAreNotFilledUpWithoutEnd) {
  EXPECT_THAT([] { Table(times(5000, "a,") + times(5000, "\n1"), {',', '.', 1}); },
              testing::ThrowsMessage<UsageError>(testing::HasSubstr("only 5000 cells")));
}

// In quadratic time, each of these would take longer than a test may.
TEST(FederatedLimits, OddTablesAreReadInLinearTime) {
  constexpr std::size_t kMany = std::size_t{1} << 21;
  const std::string quotes = std::string(kMany, ' ') + "a" + std::string(kMany, '"');
  EXPECT_EQ(split_csv(quotes, ',').at(0).cells.at(0).size(), kMany + 1);
  const std::string spaces = "a" + times(kMany, "\u200b") + std::string(8 * kMany, 'b');
  EXPECT_EQ(split_csv(spaces, ',').at(0).cells.at(0).size(), (8 * kMany) + 1);
  const std::string gaps = std::string(kMany / 8, ',') + times(kMany / 8, "1,");
  EXPECT_EQ(Table(gaps, {',', '.', 0}).names().size(), kMany / 8);
}

}  // namespace
}  // namespace ripstop::federated::limits
