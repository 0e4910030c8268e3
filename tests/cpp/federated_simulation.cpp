// The hub's real state machine and aggregation, between modelled nodes and a modelled researcher.
// A seed decides the order of all deliveries, and when links, nodes, the researcher and the hub
// die.
#include <cmath>
#include <deque>
#include <random>

#include <fmt/format.h>
#include <gmock/gmock.h>

#include "base/overloaded.h"
#include "federated/aggregation.h"
#include "federated/hub/dispatcher.h"
#include "federated/update_check.h"
#include "federated_files.h"
#include "scratch_directory.h"

namespace ripstop::federated {
namespace {

constexpr std::size_t kNodes = 5;
constexpr std::size_t kRounds = 4;

struct Scenario {
  std::uint64_t seed = 0;
  int faulty_moves = 0;   ///< After these, nothing more goes wrong, and the rounds must end.
  bool tolerant = false;  ///< Two nodes are enough, there is a deadline, and node 0 sends NaN.
};

float trained(float weight, std::size_t node) {
  return (weight * 0.7F) + std::ldexp(1.1F, 5 * static_cast<int>(node));
}

class Federation {
 public:
  explicit Federation(const Scenario& scenario) : scenario_(scenario), random_(scenario.seed) {
    for (std::size_t n = 0; n <= kNodes; ++n) {
      parties_.push_back({n < kNodes ? Member{std::to_string(n)} : Member{"r", Role::kResearcher}});
    }
  }

  /// Returns the last model's weight.
  float run() {
    for (int move = 0; done_ < kRounds && !testing::Test::HasFailure(); ++move) {
      if (move < scenario_.faulty_moves && pick(25) == 0) go_wrong();
      go_on();
      EXPECT_LT(move, scenario_.faulty_moves + 20'000) << "no progress";
    }
    const float weight = values_in(model_).at(0);
    expect_nothing_left();
    return weight;
  }

  [[nodiscard]] int restarts() const { return restarts_; }
  [[nodiscard]] int failed_rounds() const { return failed_rounds_; }

 private:
  struct Party {
    Member member;
    std::optional<ConnectionId> link;
    std::deque<Message> up;
    std::deque<Message> down;
    std::optional<Message> task;  // A node's.
    bool owes = false;
  };

  std::size_t pick(std::size_t choices) { return random_() % choices; }

  void go_on() {
    Party& party = parties_[pick(parties_.size())];
    const std::size_t move = pick(5);
    if (!party.link) {
      if (move == 0) connect(party);
    } else if (move == 0 && !party.up.empty()) {
      Message message = take(party.up);
      if (!message.files.empty() && hub_->allowance(*party.link, message) == 0)
        message.files.clear();
      hub_->receive(*party.link, message);
    } else if (move == 1 && !party.down.empty()) {
      party.member.role == Role::kNode ? hear(party, take(party.down))
                                       : study(party, take(party.down));
    } else if (move == 2 && std::exchange(party.owes, false)) {
      reply(party);
    } else if (move == 3 && !chores_.empty() && pick(4) == 0) {
      take(chores_)();
    } else if (move == 4 && !half_open_.empty() && pick(10) == 0) {
      hub_->disconnect(take(half_open_), "silence");
    }
    hub_->advance(now_ += Millis(1));
    carry_out();
  }

  void go_wrong() {
    Party& party = parties_[pick(parties_.size())];
    const std::size_t fault = pick(12);
    if (fault == 0) {
      ++restarts_;
      for (Party& each : parties_) cut(each);
      hub_.emplace();
      chores_.clear();
      half_open_.clear();
      now_ = {};
    } else if (fault == 1) {
      now_ += Millis(pick(8000));
    } else if (fault == 2 && party.task) {
      party.owes = true;  // It sends its update twice.
    } else {
      cut(party);
      if (fault > 5) return;
      party.task.reset();  // Its process has died.
      if (party.member.role == Role::kResearcher) ++ticket_;
    }
  }

  void cut(Party& party) {
    if (party.link) half_open_.push_back(*party.link);
    party = {party.member, std::nullopt, {}, {}, party.task};
  }

  void connect(Party& party) {
    hub_->connect(party.link.emplace(++connections_), party.member);
    party.member.role == Role::kNode ? say_hello(party) : ask(party, {});
  }

  static void say_hello(Party& node) {
    json::object held;
    if (node.task) held[node.task->text("experiment")] = node.task->at("ticket");
    node.up.push_back({{{"type", "hello"}, {"tasks", held}}});
  }

  static void hear(Party& node, const Message& message) {
    const bool is_held = node.task && node.task->at("ticket") == message.at("ticket");
    if (message.type() == "release") {
      if (is_held) node.task.reset();
    } else if (!is_held && message.files.empty()) {
      say_hello(node);
    } else {
      if (!is_held) node.task = message;
      node.owes = true;
    }
  }

  void reply(Party& node) {
    if (!node.task) return;
    const std::size_t n = std::stoul(node.member.name);
    const float weight = trained(values_in(node.task->files.at(kModelPart)).at(0), n);
    Message result{node.task->head};
    result.files["update"] = weights_file(spool_, {scenario_.tolerant && n == 0 ? NAN : weight});
    result.head["type"] = "result";
    result.head["reply"] = json::object{{"samples", 1 + (n * n)}};
    node.up.push_back(result);
  }

  void ask(Party& researcher, Files files) {
    json::object nodes;
    for (std::size_t n = 0; n < kNodes; ++n) nodes[std::to_string(n)] = json::object{};
    const json::object method{{"centre", "weighted mean"},
                              {"step", nullptr},
                              {"controlled_nodes", 0},
                              {"parameters", json::array{}}};
    researcher.up.push_back({{{"type", "round"},
                              {"experiment", "e"},
                              {"ticket", std::to_string(ticket_)},
                              {"work", json::object{}},
                              {"nodes", nodes},
                              {"trains", true},
                              {"least", scenario_.tolerant ? 2 : kNodes},
                              {"patience_s", 2},
                              {"deadline_s", scenario_.tolerant ? json::value(0.3) : json::value()},
                              {"method", method},
                              {"parts", {{kModelPart, model_->id}}}},
                             std::move(files)});
  }

  void study(Party& researcher, const Message& message) {
    if (message.text("ticket") != std::to_string(ticket_)) return;
    if (message.type() == "need") return ask(researcher, {{kModelPart, model_}});
    if (message.head.contains("error")) {
      EXPECT_THAT(message.text("error"), testing::HasSubstr("it needs"));
      EXPECT_TRUE(message.files.empty());
      ++failed_rounds_;
    } else {
      check(message);
      model_ = message.files.at(kModelPart);
      ++done_;
    }
    ++ticket_;
    if (done_ < kRounds) ask(researcher, {});
  }

  /// The model is the mean over exactly those nodes that the outcome calls counted, once each.
  void check(const Message& outcome) {
    double sum = 0;
    double samples = 0;
    std::size_t counted = 0;
    for (std::size_t n = 0; n < kNodes; ++n) {
      if (object_of(member(outcome.at("replies"), std::to_string(n))).contains("error")) continue;
      EXPECT_FALSE(scenario_.tolerant && n == 0);
      const auto own = static_cast<double>(1 + (n * n));
      sum += own * trained(values_in(model_).at(0), n);
      samples += own;
      ++counted;
    }
    EXPECT_GE(counted, scenario_.tolerant ? 2 : kNodes);
    EXPECT_EQ(values_in(outcome.files.at(kModelPart)).at(0), static_cast<float>(sum / samples));
  }

  void carry_out() {
    const auto send = [this](const Send& sent) {
      for (Party& party : parties_) {
        if (party.link == sent.to) party.down.push_back(sent.message);
      }
    };
    const auto check = [this](const Check& chore) {
      chores_.emplace_back([this, chore] {
        hub_->checked(chore.round, chore.node, fault_in(chore.update, chore.model));
      });
    };
    const auto reduce = [this](const Reduce& chore) {
      chores_.emplace_back(
          [this, chore] { hub_->reduced(chore.round, aggregate(chore.aggregation, spool_), ""); });
    };
    const auto hang_up = [this](const HangUp& order) {
      EXPECT_EQ(std::erase(half_open_, order.connection), 1);
    };
    for (const Effect& effect : hub_->take_effects()) {
      std::visit(Overloaded{send, check, reduce, hang_up, [](const Say&) {}}, effect);
    }
  }

  void expect_nothing_left() {
    for (Party& party : parties_) cut(party);
    for (const ConnectionId link : half_open_) hub_->disconnect(link, "the end");
    while (const std::optional<Millis> due = hub_->alarm()) hub_->advance(std::max(now_, *due));
    hub_->take_effects();
    parties_.clear();
    chores_.clear();
    model_.reset();
    EXPECT_TRUE(std::filesystem::is_empty(scratch_.path()));
  }

  template <class T>
  static T take(std::deque<T>& queue) {
    T first = std::move(queue.front());
    queue.pop_front();
    return first;
  }

  Scenario scenario_;
  std::mt19937_64 random_;
  ScratchDirectory scratch_;
  Spool spool_{scratch_.path()};
  std::optional<Dispatcher> hub_{std::in_place};
  Millis now_{0};
  std::vector<Party> parties_;
  std::deque<std::function<void()>> chores_;
  std::deque<ConnectionId> half_open_;  // Cut, but the hub has not noticed.
  ConnectionId connections_ = 0;
  Blob model_ = weights_file(spool_, {1});
  std::uint64_t ticket_ = 0;
  std::size_t done_ = 0;
  int restarts_ = 0;
  int failed_rounds_ = 0;
};

TEST(Dispatcher, TellsAResearcherThatIsDisplacedAndNamesANodeThatDoesNotAnswer) {
  Dispatcher hub;
  const auto tell = [&](ConnectionId from, std::string_view text) {
    hub.receive(from, {parse_object(text)});
  };
  const auto told = [&](ConnectionId to) {
    std::string all;
    for (const Effect& effect : hub.take_effects()) {
      const Send* send = std::get_if<Send>(&effect);
      if (send != nullptr && send->to == to) all += to_text(send->message.head);
    }
    return all;
  };
  for (const ConnectionId link : {1, 2}) {
    hub.connect(link, {"r", Role::kResearcher});
    tell(link, fmt::format(R"({{"type": "round", "experiment": "e", "ticket": "{}", "work": {{}},
        "nodes": {{"a": {{}}}}, "trains": true, "least": 1, "patience_s": 1, "deadline_s": null,
        "method": null, "parts": {{"model": 1}}}})",
                           link));
  }
  EXPECT_THAT(told(1), testing::HasSubstr("another process has taken the experiment over"));
  hub.connect(3, {"a"});
  tell(3, R"({"type": "hello", "tasks": {}})");
  tell(2, R"({"type": "question", "ticket": "q", "nodes": null, "question": {}})");
  EXPECT_EQ(told(2), "");
  hub.advance(*hub.alarm());
  EXPECT_THAT(told(2), testing::HasSubstr("has not answered in time"));
}

TEST(SimulatedFederation, EndsWithTheSameBitsWhateverIsLost) {
  const float undisturbed = Federation({}).run();
  int restarts = 0;
  for (std::uint64_t seed = 1; seed <= 100 && !HasFailure(); ++seed) {
    SCOPED_TRACE(fmt::format("seed {}", seed));
    Federation federation({seed, 3000});
    EXPECT_EQ(federation.run(), undisturbed);
    restarts += federation.restarts();
  }
  EXPECT_GT(restarts, 100);
}

TEST(SimulatedFederation, CountsEachUpdateOnceOrNotAtAllUnderADeadline) {
  int failed_rounds = 0;
  for (std::uint64_t seed = 1; seed <= 100 && !HasFailure(); ++seed) {
    SCOPED_TRACE(fmt::format("seed {}", seed));
    Federation federation({seed, 3000, true});
    federation.run();
    failed_rounds += federation.failed_rounds();
  }
  EXPECT_GT(failed_rounds, 10);
}

}  // namespace
}  // namespace ripstop::federated
