#include <algorithm>
#include <numeric>
#include <random>

#include <gmock/gmock.h>

#include "federated/draws.h"
#include "federated/node/gpu_policy.h"
#include "federated/node/table.h"
#include "federated/registry.h"
#include "net/proxy.h"
#include "ripstop/errors.h"
#include "scratch_directory.h"

namespace ripstop::federated {
namespace {

TEST(GpuPolicy, TheOwnerHasTheLastWord) {
  const auto choice = [](const GpuPolicy& policy, bool wanted, std::uint32_t present = 2) {
    const DeviceChoice chosen = choose_device(policy, wanted, present);
    return chosen.device + std::string(chosen.warnings.size(), '!');
  };
  EXPECT_EQ(choice({}, false), "cpu");
  EXPECT_EQ(choice({}, true), "cpu!");
  EXPECT_EQ(choice({.offered = true}, false), "cpu");
  EXPECT_EQ(choice({.offered = true}, true), "cuda");
  EXPECT_EQ(choice({.number = 1}, false), "cpu");
  EXPECT_EQ(choice({.number = 1}, true), "cuda:1");
  EXPECT_EQ(choice({.number = 2}, true), "cuda!");
  EXPECT_EQ(choice({.forced = true}, false), "cuda!");
  EXPECT_EQ(choice({.forced = true}, true), "cuda");
  EXPECT_EQ(choice({.offered = true}, false, 0), "cpu");
  EXPECT_EQ(choice({.offered = true}, true, 0), "cpu!");
  EXPECT_EQ(choice({.forced = true}, false, 0), "cpu!");
}

TEST(Proxy, FollowsTheUsualVariables) {
  const auto way = [](std::string_view url, std::string_view exceptions = "") {
    const std::optional<Proxy> proxy = proxy_for("Hub.Example.org", url, exceptions);
    return proxy ? proxy->address.text() : "direct";
  };
  EXPECT_EQ(way(""), "direct");
  EXPECT_EQ(way("proxy:3128"), "proxy:3128");
  EXPECT_EQ(way("HTTP://u:p@[::1]/"), "[::1]:80");
  EXPECT_EQ(way("proxy:1", "localhost, .example.org"), "direct");
  EXPECT_EQ(way("proxy:1", "*"), "direct");
  EXPECT_EQ(way("proxy:1", "ample.org"), "proxy:1");
  EXPECT_THROW(way("socks5://proxy:1"), UsageError);
}

TEST(Registry, AnInvitationExpiresButItsOwnKeyMayRepeatIt) {
  const ScratchDirectory home;
  const Registry registry(home.path());
  const auto invite = [&](const std::string& name, int seconds) {
    const Invitation made =
        registry.invite(Role::kNode, name, "h:1", std::chrono::seconds(seconds));
    return Invitation::parse(made.text()).secret;
  };
  const std::string secret = invite("a", 1000);
  EXPECT_EQ(registry.admit("key", secret).name, "a");
  EXPECT_FALSE(registry.admit("key", secret).local);
  EXPECT_THAT([&] { return registry.admit("late", invite("b", -1)); },
              testing::ThrowsMessage<UsageError>(testing::HasSubstr("has expired")));
  EXPECT_THAT(home.read("hub/members.json"), testing::Not(testing::HasSubstr(secret)));
  registry.revoke("a");
  EXPECT_THROW(static_cast<void>(registry.admit("key", secret)), UsageError);
}

TEST(Draws, EverySampleGoesToOneNode) {
  std::vector<std::int64_t> labels(1003);
  std::vector<std::uint64_t> all(labels.size());
  std::iota(all.begin(), all.end(), 0);
  std::ranges::transform(all, labels.begin(),
                         [](auto i) { return static_cast<std::int64_t>(i % 7); });
  for (std::uint64_t seed = 0; seed < 10; ++seed) {
    for (const Shares& shares :
         {deal_evenly(all.size(), 10, seed), deal_shards(labels, 10, 3, seed),
          deal_dirichlet(labels, 10, 0.3, 5, seed % 2 == 0, seed),
          hold_out(all.size(), 1e-9, seed)}) {
      std::vector<std::uint64_t> dealt;
      for (const auto& share : shares) {
        ASSERT_FALSE(share.empty());
        dealt.insert(dealt.end(), share.begin(), share.end());
      }
      std::ranges::sort(dealt);
      ASSERT_EQ(dealt, all);
    }
  }
}

TEST(Draws, DirichletSharesHaveTheirVariance) {
  const std::vector<std::int64_t> labels(200);
  for (const double alpha : {0.5, 4.0}) {
    double squares = 0;
    for (std::uint64_t seed = 0; seed < 2000; ++seed) {
      const auto size =
          static_cast<double>(deal_dirichlet(labels, 2, alpha, 1, false, seed)[0].size());
      squares += std::pow((size / 200) - 0.5, 2);
    }
    const double variance = 1 / (4 * ((2 * alpha) + 1));  // Of Beta(alpha, alpha).
    EXPECT_NEAR(squares / 2000, variance, variance / 10);
  }
}

TEST(Table, AnyTextIsReadOrRefused) {
  const std::vector<std::string> words{",", ",",  ";",      "\n",    "\n",    "\r", "\"",
                                       "1", "20", "300",    ".",     "a",     "NA", "-",
                                       "e", " ",  "\u00a0", "total", "sep=;", "="};
  std::mt19937 random(0);
  int read = 0;
  for (int round = 0; round < 5000; ++round) {
    std::string text;
    for (auto length = random() % 30; length > 0; --length) text += words[random() % words.size()];
    try {
      const Table table(text, {});
      ASSERT_EQ(array_of(table.describe().at("columns")).size(), table.names().size());
      ASSERT_EQ(table.texts(0).size(), table.rows());
      ++read;
    } catch (const UsageError&) {
      continue;
    }
  }
  EXPECT_GT(read, 1000);
}

}  // namespace
}  // namespace ripstop::federated
