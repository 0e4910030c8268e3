#include "collective/group.h"

#include <cmath>
#include <cstdint>
#include <future>
#include <latch>
#include <limits>
#include <numeric>
#include <vector>

#include <gmock/gmock.h>

#include "kernels/half.h"
#include "ripstop/errors.h"

namespace ripstop {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

constexpr Seconds kPatience{120};
constexpr Group::Call kCall{"the call", kPatience};

/// Runs each rank on a thread. Errors call them 10, 11 and so on.
void on_ranks(std::size_t size, const std::function<void(Group&)>& body) {
  const std::vector<Doorway> doorways(size);
  std::vector<GroupMember> members;
  for (const Doorway& doorway : doorways) {
    members.push_back({doorway.address(), 10 + static_cast<int>(members.size())});
  }
  std::vector<std::future<void>> ranks;
  for (std::size_t rank = 0; rank < size; ++rank) {
    ranks.push_back(std::async(std::launch::async, [&, rank] {
      Group group(doorways[rank], members, rank, kPatience);
      body(group);
    }));
  }
  for (auto& rank : ranks) rank.get();
}

template <class T>
Group::Output bytes(std::vector<T>& values) {
  return std::as_writable_bytes(std::span(values));
}

std::vector<float> terms_of(std::size_t rank, std::size_t count) {
  std::vector<float> terms(count);
  for (std::size_t i = 0; i < count; ++i) terms[i] = std::sin(static_cast<float>(i + (7 * rank)));
  return terms;
}

std::vector<float> sum_in_order(std::size_t size, std::size_t count) {
  std::vector<float> sum = terms_of(0, count);
  for (std::size_t rank = 1; rank < size; ++rank) {
    std::ranges::transform(sum, terms_of(rank, count), sum.begin(), std::plus());
  }
  return sum;
}

void sum(Group& group, std::size_t count, const Group::Call& call = kCall) {
  std::vector<float> data = terms_of(group.rank(), count);
  group.all_reduce(call, bytes(data), DType::kFloat32, ReduceOp::kSum);
  EXPECT_TRUE(data == sum_in_order(group.size(), count)) << count;
}

template <class T>
T reduced(DType dtype, ReduceOp op, const std::vector<T>& terms) {
  std::vector<const std::byte*> inputs;
  for (const T& term : terms) inputs.push_back(reinterpret_cast<const std::byte*>(&term));
  T result{};
  reducer_for(dtype, op)(inputs, 1, reinterpret_cast<std::byte*>(&result));
  return result;
}

TEST(Reduce, WrapsIntegersKeepsNanAndRoundsHalvesOnce) {
  constexpr float kNan = std::numeric_limits<float>::quiet_NaN();
  EXPECT_EQ(reduced<std::int32_t>(DType::kInt32, ReduceOp::kSum, {INT32_MAX, 1}), INT32_MIN);
  EXPECT_EQ(reduced<std::uint16_t>(DType::kUInt16, ReduceOp::kProduct, {65535, 65535}), 1);
  EXPECT_TRUE(std::isnan(reduced<float>(DType::kFloat32, ReduceOp::kMin, {1, kNan, 0})));
  EXPECT_TRUE(std::isnan(reduced<float>(DType::kFloat32, ReduceOp::kMax, {kNan, 1})));
  const std::uint16_t one = BFloat16::narrow(1);
  EXPECT_EQ(
      reduced<std::uint16_t>(DType::kBFloat16, ReduceOp::kSum, {BFloat16::narrow(256), one, one}),
      BFloat16::narrow(258));
}

TEST(Group, AllReduceSumsInTheOrderOfTheRanks) {
  for (const std::size_t size : {1, 2, 5}) {
    on_ranks(size, [](Group& group) {
      for (const std::size_t count : {0, 1, 1000, 5000, 131'072, 300'001}) sum(group, count);
      sum(group, 1'200'003);  // Enough chunks to try streaming stores too.
    });
  }
}

TEST(Group, MovesAndReducesPiecesOfAnySize) {
  on_ranks(3, [](Group& group) {
    const auto length = [](std::size_t rank) { return rank * 100'003; };
    std::vector<float> own = terms_of(group.rank(), length(2));
    std::vector<Group::Input> inputs;
    std::vector<std::vector<float>> received(3, std::vector<float>(length(group.rank())));
    std::vector<Group::Output> outputs;
    for (std::size_t peer = 0; peer < 3; ++peer) {
      inputs.emplace_back(bytes(own).first(length(peer) * sizeof(float)));
      outputs.push_back(bytes(received[peer]));
    }
    group.all_to_all(kCall, inputs, outputs);
    for (std::size_t peer = 0; peer < 3; ++peer) {
      EXPECT_TRUE(received[peer] == terms_of(peer, length(group.rank())));
    }
    group.reduce_scatter(kCall, inputs, outputs[0], DType::kFloat32, ReduceOp::kSum);
    EXPECT_TRUE(received[0] == sum_in_order(3, length(group.rank())));
  });
}

TEST(Group, DeliversMessagesInOrderAfterTheSenderHasLeft) {
  on_ranks(2, [](Group& group) {
    Mesh& mesh = group.mesh();
    std::vector<float> small = terms_of(0, 3);
    std::vector<float> large = terms_of(1, 100'000);
    if (group.rank() == 0) {
      mesh.send(1, 5, bytes(large), kPatience);
      mesh.send(1, 5, bytes(small), kPatience);
      return;
    }
    EXPECT_THAT([&] { mesh.receive(*mesh.post_receive(0, 6), {}, kPatience); },
                ThrowsMessage<JobFailed>(HasSubstr("rank 10: it has died or left")));
    for (const std::vector<float>& expected : {large, small}) {
      std::vector<float> data(expected.size());
      EXPECT_EQ(mesh.receive(*mesh.post_receive({}, 5), bytes(data), kPatience), 0);
      EXPECT_TRUE(data == expected);
    }
  });
}

TEST(Group, AReceiveThatHasTimedOutTakesNoLaterMessage) {
  std::promise<void> timed_out;
  on_ranks(2, [&](Group& group) {
    Mesh& mesh = group.mesh();
    if (group.rank() == 0) {
      timed_out.get_future().wait();
      return mesh.send(1, 5, {}, kPatience);
    }
    EXPECT_THROW(mesh.receive(*mesh.post_receive(0, 5), {}, Seconds(0)), JobFailed);
    timed_out.set_value();
    EXPECT_EQ(mesh.receive(*mesh.post_receive(0, 5), {}, kPatience), 0);
  });
}

TEST(Group, GoesOnAfterAMismatch) {
  on_ranks(3, [](Group& group) {
    EXPECT_THAT([&] { sum(group, group.rank() == 1 ? 300'000 : 4); },
                ThrowsMessage<MismatchError>(HasSubstr("rank 11 called the call (SUM of 300000")));
    sum(group, 4);
  });
}

TEST(Group, NamesARankThatHasLeft) {
  on_ranks(3, [](Group& group) {
    if (group.rank() == 2) return;
    EXPECT_THAT([&] { sum(group, 4); },
                ThrowsMessage<JobFailed>(HasSubstr("rank 12 died or left")));
  });
}

TEST(Group, TellsALateRankOfTheTimeout) {
  std::latch timed_out(1);
  on_ranks(2, [&](Group& group) {
    if (group.rank() == 1) timed_out.wait();
    const Group::Call hasty{"the call", Seconds(0.05)};
    EXPECT_THAT([&] { sum(group, 4, hasty); },
                ThrowsMessage<JobFailed>(HasSubstr("0.05 s of waiting for rank 11")));
    if (group.rank() == 0) timed_out.count_down();
  });
}

}  // namespace
}  // namespace ripstop
