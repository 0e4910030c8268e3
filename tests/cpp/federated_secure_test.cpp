// Secure aggregation between the hub's real state machine and real participants.
#include <deque>
#include <random>

#include <fmt/format.h>
#include <gmock/gmock.h>

#include "federated/hub/dispatcher.h"
#include "federated/secure/participant.h"
#include "federated_files.h"
#include "scratch_directory.h"

namespace ripstop::federated {
namespace {

using testing::HasSubstr;

constexpr std::array kPhases{"keys", "shares", "masked", "confirm", "reveal"};

/// One round, in which node n has n + 1 samples and moves the weights by n and by 1.
class SecureRound {
 public:
  struct Node {
    Identity identity{Identity::create()};
    Participant::Conditions conditions{"task", 3};
    std::optional<Participant> participant;
    std::optional<ConnectionId> link;
  };
  /// May change a message of secure aggregation on its way. If it returns false, that is lost.
  using Meddler = std::function<bool(std::size_t node, Message&)>;

  explicit SecureRound(std::size_t count) : nodes(count) {
    hub_.connect(0, {"r", Role::kResearcher});
    for (std::size_t n = 0; n < count; ++n) connect(n);
  }

  Message run(const json::value& least_summed = 1, std::string_view centre = "weighted mean") {
    json::object all;
    for (std::size_t n = 0; n < nodes.size(); ++n) all[std::to_string(n)] = json::object{};
    json::object head = parse_object(R"({"type": "round", "experiment": "e", "ticket": "t",
        "work": {}, "trains": true, "least": 1, "deadline_s": null, "patience_s": 1,
        "method": {"step": null, "controlled_nodes": 0, "parameters": []}})");
    head["method"].get_object()["centre"] = centre;
    head["nodes"] = all;
    if (least_summed.is_null()) head["least"] = nodes.size();
    head["least_summed"] = least_summed;
    head["parts"] = json::object{{"model", model_->id}};
    hub_.receive(0, {head, {{"model", model_}}});
    while (!outcome_) {
      for (Effect& effect : hub_.take_effects()) effects_.push_back(std::move(effect));
      if (effects_.empty()) {
        hub_.advance(hub_.alarm().value());  // Or it would wait for ever.
        continue;
      }
      Effect effect = std::move(effects_.front());
      effects_.pop_front();
      carry_out(effect);
    }
    return *outcome_;
  }

  void disconnect(std::size_t n) { hub_.disconnect(*std::exchange(nodes[n].link, {}), "lost"); }

  void connect(std::size_t n) {
    Node& node = nodes[n];
    node.link = ++links_;
    hub_.connect(links_, {std::to_string(n), Role::kNode, false, node.identity.fingerprint()});
    hello(node);
  }

  void restart(std::size_t n) {
    disconnect(n);
    nodes[n].participant.reset();
    connect(n);
  }

  void revoke(std::size_t n) {
    nodes[n].link.reset();
    hub_.expel(std::to_string(n));
  }

  /// Checks the result against the replies, and returns the nodes that were counted.
  static std::string counted_in(const Message& outcome) {
    if (outcome.head.contains("error")) return to_text(outcome.head);
    std::string counted;
    double sum = 0;
    double total = 0;
    for (const auto& reply : object_of(outcome.at("replies"))) {
      if (object_of(reply.value()).contains("error")) continue;
      const double n = std::stod(reply.key());
      counted += reply.key();
      sum += (n + 1) * n;
      total += n + 1;
    }
    const std::vector<float> model = values_in(outcome.files.at(kModelPart));
    EXPECT_NEAR(model.at(0), 0.25 + (sum / total), 1e-6);
    EXPECT_NEAR(model.at(1), 0.5, 1e-6);
    return counted;
  }

  ScratchDirectory home;
  Spool spool{home.path() / "spool"};
  std::vector<Node> nodes;
  Meddler to_node = [](std::size_t, Message&) { return true; };
  Meddler to_hub = to_node;
  /// By attempt and node, the kinds of its shares that the hub has been sent.
  std::map<std::pair<std::string, std::string>, Names> revealed;

 private:
  void hello(const Node& node) {
    json::object held;
    if (node.participant) held["r/e"] = "t";
    hub_.receive(*node.link, {{{"type", "hello"}, {"tasks", held}}});
  }

  void carry_out(Effect& effect) {
    if (const auto* reduce = std::get_if<Reduce>(&effect)) {
      try {
        hub_.reduced(reduce->round, aggregate_masked(reduce->aggregation, *reduce->opening, spool),
                     "");
      } catch (const FormatError& error) {
        hub_.reduced(reduce->round, {}, error.what());
      }
    }
    auto* send = std::get_if<Send>(&effect);
    if (send == nullptr) return;
    if (send->to == 0) outcome_ = send->message;
    const auto node = std::ranges::find(nodes, send->to, &Node::link);
    if (node != nodes.end()) hear(node - nodes.begin(), send->message);
  }

  void hear(std::size_t n, Message& message) {
    Node& node = nodes[n];
    if (message.type() == "task") {
      const Blob update = weights_file(spool, {0.25F + static_cast<float>(n), 0.5F});
      if (!node.participant) {
        node.participant.emplace(node.identity, node.conditions,
                                 Summand{update, model_, n + 1, nodes.size()});
      }
      message.head["type"] = "result";
      message.head["reply"] = json::object{};
      return hub_.receive(*node.link, {message.head});
    }
    if (message.type() != "secure" || !to_node(n, message)) return;
    if (!node.participant) return hello(node);
    Message answer = node.participant->answer(message, spool);
    if (!to_hub(n, answer)) return;
    if (answer.text("phase") == "reveal" && answer.head.contains("content")) {
      for (const auto& kind : object_of(answer.at("content"))) {
        for (const auto& share : object_of(kind.value())) {
          Names& kinds = revealed[{answer.text("attempt"), share.key()}];
          kinds.insert(kind.key());
          EXPECT_EQ(kinds.size(), 1) << "both kinds of share of node " << share.key();
        }
      }
    }
    hub_.receive(*node.link, answer);
  }

  Blob model_ = weights_file(spool, {0.25F, -0.5F});
  Dispatcher hub_;
  ConnectionId links_ = 0;
  std::deque<Effect> effects_;
  std::optional<Message> outcome_;
};

json::object& content_of(Message& message) {
  return message.head["content"].get_object();
}

/// The first `count` of the nodes 7, 2, 4 and 9 are lost when they are asked in that phase.
void lose_in(SecureRound& round, const std::string& phase, std::size_t count) {
  round.to_node = [&round, phase, count](std::size_t n, Message& request) {
    const bool is_lost = request.text("phase") == phase &&
                         std::string("7249").find(static_cast<char>('0' + n)) < count;
    if (is_lost) round.disconnect(n);
    return !is_lost;
  };
}

/// Changes what one node is sent, or sends, in one phase.
SecureRound::Meddler changing(std::size_t node, const std::string& phase,
                              const std::function<void(json::object&)>& change) {
  return [=](std::size_t n, Message& message) {
    if (n == node && message.text("phase") == phase) change(content_of(message));
    return true;
  };
}

void flip_a_bit(json::value& base64) {
  std::string bytes = from_base64(string_of(base64));
  bytes.at(0) ^= 1;
  base64 = to_base64(bytes);
}

void expect_nothing_unmasked(SecureRound& round, const std::string& words) {
  const Message outcome = round.run();
  EXPECT_THAT(to_text(outcome.head), HasSubstr(words));
  EXPECT_TRUE(outcome.head.contains("error") && outcome.files.empty());
  EXPECT_THAT(round.revealed, testing::IsEmpty());
}

TEST(SecureSum, UpToThreeOfTenNodesMayDropInEachPhase) {
  const std::array left{"0123456789", "012345689", "01345689", "0135689"};
  for (const std::string phase : kPhases) {
    for (std::size_t lost = 0; lost <= 3; ++lost) {
      SecureRound round(10);
      lose_in(round, phase, lost);
      const bool have_uploaded = phase == "confirm" || phase == "reveal";
      EXPECT_EQ(SecureRound::counted_in(round.run()), left.at(have_uploaded ? 0 : lost)) << phase;
    }
  }
}

TEST(SecureSum, TooFewSurvivorsEndTheRound) {
  for (const std::string phase : {"shares", "masked", "confirm"}) {
    SecureRound round(10);
    lose_in(round, phase, 4);
    expect_nothing_unmasked(round, "too few nodes are left for secure aggregation: it needs 7");
  }
  SecureRound late(10);
  lose_in(late, "reveal", 4);
  EXPECT_THAT(late.run().text("error"), HasSubstr("it needs 7, and has 6"));
  SecureRound early(10);
  lose_in(early, "keys", 4);
  EXPECT_THAT(early.run(nullptr).text("error"), HasSubstr("it needs 7, and has 6"));
  SecureRound demanding(10);
  lose_in(demanding, "masked", 2);
  EXPECT_THAT(demanding.run(9).text("error"), HasSubstr("it needs 9, and has 8"));
}

TEST(SecureSum, AfterRestartsAndLostMessagesAllCountAndNoMaskIsUsedTwice) {
  for (std::uint64_t seed = 0; seed < 60; ++seed) {
    std::mt19937_64 random(seed);
    SecureRound round(3 + (seed % 3));
    std::map<std::uint64_t, std::string> attempts;  // By an upload's first word.
    int restarts = 0;
    round.to_node = [&](std::size_t n, Message&) {
      const std::size_t victim = random() % round.nodes.size();
      if (random() % 10 != 0 || ++restarts > 3) return true;
      round.restart(victim);
      return victim != n;
    };
    round.to_hub = [&](std::size_t n, Message& answer) {
      for (const auto& [name, upload] : answer.files) {
        std::uint64_t word = 0;
        read_at(open_blob(*upload, 0), 0, std::as_writable_bytes(std::span(&word, 1)));
        const std::string attempt = answer.text("attempt");
        EXPECT_EQ(attempts.emplace(word, attempt).first->second, attempt);
      }
      if (random() % 6 != 0) return true;
      round.disconnect(n);
      round.connect(n);
      return false;
    };
    EXPECT_EQ(SecureRound::counted_in(round.run()), std::string("01234", round.nodes.size()))
        << seed;
  }
}

TEST(SecureSum, ANodeThatKeepsRestartingOrIsRevokedIsLeftOut) {
  SecureRound round(7);
  round.to_node = [&](std::size_t n, Message& request) {
    if (n == 1 && request.text("phase") == "shares") round.restart(1);
    return n != 1 || request.text("phase") != "shares";
  };
  round.to_hub = [&](std::size_t n, Message& answer) {
    if (n == 6 && answer.text("phase") == "masked") round.revoke(0);  // Its upload has come.
    return true;
  };
  const Message outcome = round.run();
  EXPECT_EQ(SecureRound::counted_in(outcome), "23456");
  EXPECT_THAT(to_text(outcome.head), HasSubstr("it has restarted too often"));
}

TEST(SecureSum, ANodesMinimumIsTheWholeGroupsThreshold) {
  SecureRound enough(10);
  enough.nodes[0].conditions.min_group = 10;
  lose_in(enough, "keys", 1);
  const Message outcome = enough.run();
  EXPECT_EQ(SecureRound::counted_in(outcome), "12345689");
  EXPECT_THAT(to_text(outcome.head), HasSubstr("at least 10 nodes, and this one has 9"));

  SecureRound shrunk(10);
  shrunk.nodes[0].conditions.min_group = 9;
  lose_in(shrunk, "masked", 2);
  expect_nothing_unmasked(shrunk, "it needs 9, and has 8");

  SecureRound lying(4);
  lying.to_node = changing(0, "shares", [](json::object& group) {
    group.erase("2");
    group.erase("3");
  });
  expect_nothing_unmasked(lying, "the hub goes on with 2 nodes, where 3 are needed");
}

TEST(SecureSum, AForgedOrReplayedKeyMessageEndsTheRound) {
  SecureRound by_hub(4);
  by_hub.to_node = changing(0, "shares", [](json::object& group) {
    group["1"].get_object()["masking_key"] = to_base64(public_key_of(Secret::draw()));
  });
  expect_nothing_unmasked(by_hub, "the key message of 1 is forged or replayed");

  SecureRound impostor(4);
  impostor.nodes[1].identity = Identity(Identity::create());
  expect_nothing_unmasked(impostor, "it is not signed with its enrolled key");

  for (const bool by_node : {true, false}) {
    SecureRound round(4);
    Participant earlier(round.nodes[1].identity, round.nodes[1].conditions, {});
    const json::object old = object_of(
        earlier
            .answer({{{"attempt", "old"}, {"phase", "keys"}, {"content", {{"node", "1"}}}}},
                    round.spool)
            .at("content"));
    if (by_node) round.to_hub = changing(1, "keys", [&](json::object& keys) { keys = old; });
    if (!by_node) round.to_node = changing(0, "shares", [&](json::object& all) { all["1"] = old; });
    expect_nothing_unmasked(round, "the key message of 1 is forged or replayed");
  }
}

TEST(SecureSum, ANodeStaysOutOfAGroupWithAStrangerAndAnotherModelEndsTheRound) {
  SecureRound round(4);
  for (const std::size_t n : {1, 2}) {
    round.nodes[0].conditions.peers.insert(round.nodes[n].identity.fingerprint());
  }
  const Message outcome = round.run();
  EXPECT_EQ(SecureRound::counted_in(outcome), "123");
  EXPECT_THAT(to_text(outcome.head), HasSubstr("the key of 3 is not among the peers"));
  SecureRound other(4);
  other.nodes[3].conditions.task = "another";
  expect_nothing_unmasked(other, "node 3 was given another plan or model");
}

TEST(SecureSum, AMalformedShareEndsTheRound) {
  SecureRound sealed(4);
  sealed.to_hub = changing(1, "shares", [](json::object& shares) { flip_a_bit(shares["2"]); });
  expect_nothing_unmasked(sealed, "the share from 1 is malformed");
  SecureRound missing(4);
  missing.to_hub = changing(1, "shares", [](json::object& shares) { shares["2"] = "AAAA"; });
  expect_nothing_unmasked(missing, "a share has the wrong length");

  for (const std::string kind : {"seeds", "keys"}) {
    SecureRound round(10);
    lose_in(round, "masked", 1);
    round.to_hub = changing(1, "reveal", [&](json::object& shares) {
      flip_a_bit(shares[kind].get_object().begin()->value());
    });
    const Message outcome = round.run();
    EXPECT_THAT(outcome.text("error"), HasSubstr("wrong"));
    EXPECT_TRUE(outcome.files.empty());
  }
}

TEST(SecureSum, AHubCannotGetBothKindsOfShare) {
  // It tells one node that another has dropped out, and passes the true signatures on.
  SecureRound split(4);
  const auto without_3 = [](json::object& list) { list["counted"].get_array().pop_back(); };
  json::value signature;
  split.to_node = changing(0, "confirm", without_3);
  split.to_hub =
      changing(0, "confirm", [&](json::object& answer) { signature = answer["signature"]; });
  expect_nothing_unmasked(split, "it has not signed the list");

  // It asks the same of the nodes directly, and once more after an answer.
  SecureRound round(4);
  std::string refusals;
  round.to_node = [&](std::size_t n, Message& request) {
    if (n != 0 || request.text("phase") != "reveal") return true;
    Participant& node = *round.nodes[0].participant;
    Message forged = request;
    content_of(forged)["1"] = signature;
    refusals += Participant(node).answer(forged, round.spool).text("error");
    EXPECT_TRUE(node.answer(request, round.spool).head.contains("content"));
    Message again = request;
    again.head["phase"] = "confirm";
    again.head["content"] = json::object{{"counted", {"0", "1", "2"}}};
    refusals += Participant(node).answer(again, round.spool).text("error");
    return true;
  };
  EXPECT_EQ(SecureRound::counted_in(round.run()), "0123");
  EXPECT_THAT(refusals, testing::ContainsRegex("not told the same.*out of turn"));
}

TEST(SecureSum, AnUpdateGoesIntoNoSecondSumOfOtherNodes) {
  SecureRound first(4);
  EXPECT_EQ(SecureRound::counted_in(first.run()), "0123");
  SecureRound second(3);
  for (std::size_t n = 0; n < 3; ++n) {
    second.nodes[n].identity = first.nodes[n].identity;
    second.nodes[n].participant = first.nodes[n].participant;
    second.disconnect(n);
    second.connect(n);
  }
  expect_nothing_unmasked(second, "has already gone into a sum of other nodes");
}

TEST(SecureSum, AMedianIsRefused) {
  EXPECT_THAT(SecureRound(3).run(1, "median").text("error"), HasSubstr("needs single updates"));
}

}  // namespace
}  // namespace ripstop::federated
