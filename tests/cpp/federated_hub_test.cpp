// The real server and researcher over loopback, which the sanitizers cannot see from Python.
#include <atomic>
#include <thread>

#include <gmock/gmock.h>

#include "federated/hub/server.h"
#include "federated/method.h"
#include "federated/registry.h"
#include "federated/researcher.h"
#include "federated_files.h"
#include "ripstop/errors.h"
#include "scratch_directory.h"

namespace ripstop::federated {
namespace {

/// A hub, and a node that adds 1 to each weight, on a thread of their own.
class RunningHub : public testing::Test {
 protected:
  RunningHub() {
    thread_ = std::jthread([this] { loop_.run(); });
  }
  void TearDown() override {
    loop_.post([this] { loop_.stop(); });
  }

  Message request_round(const Blob& model, const std::function<void()>& check_in = [] {}) {
    const json::object method{{"centre", "weighted mean"},
                              {"step", nullptr},
                              {"controlled_nodes", 0},
                              {"parameters", json::array{}}};
    const json::object head{{"type", "round"},        {"experiment", "e"},
                            {"work", json::object{}}, {"nodes", {{"a", json::object{}}}},
                            {"trains", true},         {"least", 1},
                            {"deadline_s", nullptr},  {"method", method}};
    return researcher.request(head, {{kModelPart, model}}, std::chrono::seconds(300),
                              {[](const json::object&) {}, check_in});
  }

  ScratchDirectory home;
  Spool spool{home.path() / "spool"};
  Researcher researcher{home.path(), "r", &spool};
  std::atomic<bool> answers = true;
  std::atomic<bool> deep = false;

 private:
  void work(const Message& task) {
    if (task.type() != "task" || !answers) return;
    std::vector<float> weights = values_in(task.files.at(kModelPart));
    for (float& weight : weights) ++weight;
    Message result{task.head, {{"update", weights_file(spool, weights)}}};
    result.head["type"] = "result";
    result.head["reply"] =
        parse_object(deep ? R"({"samples": 3, "x": [[[[[[[[[1]]]]]]]]]})" : R"({"samples": 3})");
    node_.send(result);
  }

  /// By invitation, since a process cannot see its own hub's lock.
  Profile invited(Role role, const std::string& name) {
    Profile profile(home.path(), role, name);
    const Invitation invitation =
        Registry(home.path()).invite(role, name, {}, std::chrono::hours(1));
    const std::jthread joining([&] {
      profile.join(invitation);
      loop_.post([this] { loop_.stop(); });
    });
    loop_.run();
    return profile;
  }

  int proxy_off_ = ::setenv("NO_PROXY", "*", 1);
  EventLoop loop_;
  HubServer server_{loop_, {home.path(), std::nullopt, [](const std::string&) {}}};
  Profile researchers_ = invited(Role::kResearcher, "r");
  Profile profile_ = invited(Role::kNode, "a");
  Uplink node_{loop_,
               profile_,
               &spool,
               {.opened = [this] { node_.send({{{"type", "hello"}, {"tasks", json::object{}}}}); },
                .allowance = [](const Message&) { return 1 << 30; },
                .received = [this](const Message& task) { work(task); },
                .closed = [](const WebSocket::Closure&) {}}};
  std::jthread thread_;
};

TEST_F(RunningHub, AModelOfManyChunksGoesRoundAndACancelledRoundLeavesNoTrace) {
  Blob model = weights_file(spool, std::vector<float>(Link::kChunkBytes + 3));
  model = request_round(model).files.at(kModelPart);
  answers = false;
  EXPECT_THROW(request_round(model, [] { throw Error("Ctrl-C"); }), Error);
  answers = true;
  model = request_round(model).files.at(kModelPart);
  EXPECT_EQ(values_in(model), std::vector<float>(Link::kChunkBytes + 3, 2));
}

TEST_F(RunningHub, ATooDeepReplyIsRejectedBeforeItCanSpoilARecord) {
  deep = true;
  const Message outcome = request_round(weights_file(spool, {1}));
  EXPECT_THAT(to_text(outcome.at("replies")), testing::HasSubstr("it is too large"));
}

TEST_F(RunningHub, AMalformedRequestIsAnsweredAndTheHubGoesOn) {
  const Message refusal = researcher.request({{"type", "round"}}, {}, std::chrono::seconds(300),
                                             {[](const json::object&) {}, [] {}});
  EXPECT_THAT(refusal.text("error"), testing::HasSubstr("lacks its \"work\""));
  EXPECT_EQ(values_in(request_round(weights_file(spool, {1})).files.at(kModelPart)).at(0), 2);
}

}  // namespace
}  // namespace ripstop::federated
