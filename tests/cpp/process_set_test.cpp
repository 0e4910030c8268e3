#include "collective/named/process_set.h"

#include <algorithm>
#include <array>
#include <condition_variable>
#include <deque>
#include <future>
#include <latch>
#include <list>
#include <map>
#include <mutex>
#include <random>
#include <thread>

#include <gmock/gmock.h>

#include "collective/named/timeline.h"
#include "kernels/half.h"
#include "net/wire.h"
#include "ripstop/errors.h"
#include "scratch_directory.h"

namespace ripstop::named {
namespace {

using testing::Each;
using testing::ElementsAre;
using testing::FloatNear;
using testing::HasSubstr;
using testing::Pointwise;
using testing::ThrowsMessage;
using Values = std::vector<float>;

/// The network between ranks that are threads.
struct Network {
  std::mutex mutex;
  std::condition_variable changed;
  std::map<std::pair<std::size_t, std::size_t>, std::deque<std::string>> parcels;
  std::optional<std::size_t> mute;  ///< What this rank sends is lost, and nobody is told.
  bool lost_something = false;
};

class MemoryWire final : public Wire {
 public:
  MemoryWire(Network& network, std::size_t rank) : network_(network), rank_(rank) {}

  void begin(std::span<const Input> inputs, std::span<const Output> outputs) override {
    const std::scoped_lock lock(network_.mutex);
    network_.lost_something |= network_.mute == rank_;
    for (std::size_t to = 0; to < inputs.size() && network_.mute != rank_; ++to) {
      if (!inputs[to].empty()) network_.parcels[{rank_, to}].emplace_back(text_of(inputs[to]));
    }
    awaited_.assign(outputs.begin(), outputs.end());
    network_.changed.notify_all();
  }

  std::optional<std::size_t> finish(Seconds patience) override {
    std::unique_lock lock(network_.mutex);
    std::size_t from = 0;
    const bool done = network_.changed.wait_for(lock, patience, [&] {
      for (; from < awaited_.size(); ++from) {
        auto& queue = network_.parcels[{from, rank_}];
        if (awaited_[from].empty()) continue;
        if (queue.empty()) return false;
        EXPECT_EQ(queue.front().size(), awaited_[from].size());
        std::ranges::copy(bytes_of(queue.front()), std::exchange(awaited_[from], {}).begin());
        queue.pop_front();
      }
      return true;
    });
    return done ? std::nullopt : std::optional(from);
  }

 private:
  Network& network_;
  std::size_t rank_;
  std::vector<Output> awaited_;
};

Request request_for(Kind kind, std::string name, const Values& values) {
  return {kind, std::move(name), {{DType::kFloat32, {std::ssize(values)}}}};
}

std::vector<Operand> in_place(Values& values) {
  auto* bytes = reinterpret_cast<std::byte*>(values.data());
  return {{bytes, bytes}};
}

struct Rank {
  std::shared_ptr<Operation> start_sum(std::string name, Values& values) const {
    return set.submit(request_for(Kind::kAllReduce, std::move(name), values), in_place(values));
  }

  /// Returns the result, or else the values as the operation has left them.
  Values run(Request request, Values values) const {
    const auto operation = set.submit(std::move(request), in_place(values), true);
    set.wait(*operation);
    if (operation->results.empty()) return values;
    const auto& [layout, memory] = operation->results.front();
    const auto* first = reinterpret_cast<const float*>(memory.get());
    return {first, first + layout.rows()};
  }

  Values run(Kind kind, const Values& values, Reduction reduction = Reduction::kSum) const {
    Request request = request_for(kind, "x", values);
    request.reduction = reduction;
    return run(std::move(request), values);
  }

  [[nodiscard]] int join() const {
    const auto operation = set.submit({.kind = Kind::kJoin}, {});
    set.wait(*operation);
    return operation->last_rank;
  }

  ProcessSet& set;
  int number;
  float value;  ///< One more than its number.
};

/// The parameter has a letter for each of three ranks: its host.
class ProcessSetTest : public testing::TestWithParam<std::string> {
 protected:
  void on_ranks(const std::function<void(const Rank&)>& body) {
    std::list<Entrance> entrances;
    std::vector<Card> cards;
    for (const char host : GetParam()) {
      const auto rank = static_cast<int>(cards.size());
      cards.push_back(entrances.emplace_back(rank, std::string{host}, "127.0.0.1", tuning).card);
    }
    std::list<Channel> strangers;
    for (const std::string& words : strangers_words) {
      strangers.emplace_back(dial(cards.front().address).socket).send(words);
    }
    std::vector<std::future<void>> ranks;
    for (const Entrance& entrance : entrances) {
      ranks.push_back(std::async(std::launch::async, [&] {
        const int rank = entrance.card.rank;
        ProcessSet::Options own = options;
        if (rank != 0) own.timeline = nullptr;
        ProcessSet set(entrance, cards, std::make_unique<MemoryWire>(network, rank), own);
        body({set, rank, static_cast<float>(rank + 1)});
      }));
    }
    for (auto& rank : ranks) rank.get();
  }

  Network network;
  Tuning tuning;
  std::vector<std::string> strangers_words;  ///< They call the first rank before its peers do.
  ProcessSet::Options options{.stall_timeout = Seconds(120)};
};

INSTANTIATE_TEST_SUITE_P(Hosts, ProcessSetTest, testing::Values("aaa", "aba", "abc"),
                         [](const auto& test) { return test.param; });

TEST_P(ProcessSetTest, ThreadsOfEachRankMaySubmitInAnyOrder) {
  tuning = {.fusion_bytes = 2000, .cache_slots = 16};
  on_ranks([](const Rank& rank) {
    const auto work = [&](int thread) {
      std::mt19937 random(static_cast<unsigned>((2 * rank.number) + thread));
      std::vector<std::size_t> sizes = {0, 1, 2, 3, 50, 100, 200, 400, 499, 501, 9000, 300'001};
      for (int step = 0; step < 4; ++step) {
        std::ranges::shuffle(sizes, random);
        std::map<std::size_t, Values> tensors;
        std::vector<std::shared_ptr<Operation>> operations;
        for (const std::size_t size : sizes) {
          tensors[size].assign(size, rank.value * static_cast<float>(size));
          operations.push_back(
              rank.start_sum(testing::PrintToString(std::pair(thread, size)), tensors[size]));
        }
        for (const auto& operation : operations) rank.set.wait(*operation);
        for (const auto& [size, sum] : tensors) {
          EXPECT_EQ(std::ranges::count(sum, 6.0F * static_cast<float>(size)), size);
        }
      }
    };
    const std::jthread other(work, 1);
    work(0);
  });
}

TEST_P(ProcessSetTest, OperationsFinishWhileNobodyWaits) {
  on_ranks([](const Rank& rank) {
    Values values{rank.value};
    const auto operation = rank.start_sum("x", values);
    while (!rank.set.poll(*operation)) std::this_thread::yield();
    EXPECT_THAT(values, ElementsAre(6));
  });
}

TEST_P(ProcessSetTest, ACallerWithoutTheTokenTakesNobodysPlace) {
  strangers_words = {"nonsense", wire::encode(std::uint64_t{7}) + wire::encode(std::uint64_t{1})};
  on_ranks([](const Rank& rank) { EXPECT_THAT(rank.run(Kind::kAllReduce, {1}), ElementsAre(3)); });
}

TEST_P(ProcessSetTest, EachKindGivesItsResult) {
  on_ranks([](const Rank& rank) {
    const float own = rank.value;
    EXPECT_THAT(rank.run(Kind::kAllReduce, {own, 3}, Reduction::kAverage), ElementsAre(2, 3));
    EXPECT_THAT(rank.run(Kind::kAllGather, Values(rank.number, own)), ElementsAre(2, 3, 3));
    EXPECT_THAT(rank.run(Kind::kBroadcast, {own}), ElementsAre(1));
    EXPECT_THAT(rank.run(Kind::kAllToAll, {own, own + 3, own + 6}),
                ElementsAre((3 * own) - 2, (3 * own) - 1, 3 * own));
    const std::vector<Values> shares = {{6, 3}, {12}, {15}};
    EXPECT_EQ(rank.run(Kind::kReduceScatter, {own, 1, 4, 5}), shares[rank.number]);
  });
}

TEST_P(ProcessSetTest, AMeanOfHalvesIsFiniteWhereTheirSumIsNot) {
  on_ranks([](const Rank& rank) {
    std::array<Float16::Storage, 4> halves{};
    halves.fill(Float16::narrow(rank.number == 1 ? 40'000 : 64'000));
    Request request{Kind::kAllReduce, "x", {{DType::kFloat16, {4}}}};
    request.reduction = Reduction::kAverage;
    auto* bytes = reinterpret_cast<std::byte*>(halves.data());
    rank.set.wait(*rank.set.submit(std::move(request), {{bytes, bytes}}, true));
    EXPECT_THAT(halves, Each(Float16::narrow(56'000)));
  });
}

TEST_P(ProcessSetTest, AdasumAddsWhatIsOrthogonalAndAveragesWhatIsEqual) {
  on_ranks([](const Rank& rank) {
    const auto adasum = [&](const std::vector<Values>& all) {
      return rank.run(Kind::kAllReduce, all[rank.number], Reduction::kAdasum);
    };
    EXPECT_THAT(adasum({{1, 0, 0, 0}, {0, 2, 0, 0}, {0, 0, 0, 3}}), ElementsAre(1, 2, 0, 3));
    EXPECT_THAT(adasum({{1, 2}, {1, 2}, {1, 2}}), ElementsAre(1, 2));
    EXPECT_THAT(adasum({{1, 0}, {1, 1}, {0, 0}}), Pointwise(FloatNear(1e-6F), Values{1.25, 0.75}));
  });
}

TEST_P(ProcessSetTest, RanksThatHaveJoinedChangeNoResult) {
  on_ranks([](const Rank& rank) {
    if (rank.number > 0) {
      EXPECT_THAT(rank.run(Kind::kAllReduce, Values(9000, rank.value)), Each(5));
      EXPECT_THAT(rank.run(Kind::kAllReduce, {rank.value}, Reduction::kMin), ElementsAre(2));
      EXPECT_THAT(rank.run(Kind::kAllReduce, {rank.value}, Reduction::kProduct), ElementsAre(6));
      EXPECT_THAT(rank.run(Kind::kAllGather, {rank.value}), ElementsAre(2, 3));
      EXPECT_THAT([&] { rank.run(Kind::kBroadcast, {1}); },
                  ThrowsMessage<MismatchError>(HasSubstr("its root, rank 0, has called join")));
    }
    if (rank.number == 1) {
      EXPECT_THAT(rank.run(Kind::kAllReduce, {7}), ElementsAre(7));
    }
    EXPECT_EQ(rank.join(), 1);
    EXPECT_THAT(rank.run(Kind::kAllReduce, {rank.value}), ElementsAre(6));
  });
}

TEST_P(ProcessSetTest, TheSetGoesOnAfterADisagreementOrADuplicate) {
  on_ranks([](const Rank& rank) {
    EXPECT_THAT([&] { rank.run(Kind::kAllReduce, Values(rank.number == 2 ? 3 : 1)); },
                ThrowsMessage<MismatchError>(HasSubstr("[1] on ranks 0, 1; [3] on rank 2")));
    Values values{rank.value};
    const auto operation = rank.start_sum("x", values);
    while (!operation->done) std::this_thread::yield();
    EXPECT_THROW(rank.start_sum("x", values), UsageError);
    rank.set.wait(*operation);
    EXPECT_THAT(rank.run(Kind::kAllReduce, values), ElementsAre(18));
  });
}

TEST_P(ProcessSetTest, ARankThatLeavesIsNamed) {
  on_ranks([](const Rank& rank) {
    EXPECT_THAT(rank.run(Kind::kAllReduce, {1}), ElementsAre(3));
    if (rank.number == 1) return;
    for (int attempt = 0; attempt < 2; ++attempt) {
      EXPECT_THAT([&] { rank.run(Kind::kAllReduce, {1}); },
                  ThrowsMessage<JobFailed>(HasSubstr("allreduce 'x' failed: rank 1 died, exited")));
    }
  });
}

using AcrossHostsTest = ProcessSetTest;
INSTANTIATE_TEST_SUITE_P(Hosts, AcrossHostsTest, testing::Values("aba", "abc"),
                         [](const auto& test) { return test.param; });

TEST_P(AcrossHostsTest, ARankThatLeavesWithinATransferIsNamedThoughTheWireMissesIt) {
  options.draining_timeout = Seconds(0.1);
  network.mute = 1;
  on_ranks([&](const Rank& rank) {
    Values values{1, 2, 3};
    const auto operation = rank.start_sum("x", values);
    if (rank.number != 1) {
      EXPECT_THAT([&] { rank.set.wait(*operation); },
                  ThrowsMessage<JobFailed>(HasSubstr("allreduce 'x' failed: rank 1 died, exited")));
      return;
    }
    std::unique_lock lock(network.mutex);
    network.changed.wait(lock, [&] { return network.lost_something; });
    lock.unlock();
    rank.set.close();
  });
}

TEST_P(ProcessSetTest, AnAbortEndsTheWaitsOfAllRanks) {
  std::latch failed(2);
  on_ranks([&](const Rank& rank) {
    if (rank.number == 2) {
      rank.set.abort("the reason");
      failed.wait();
      return;
    }
    EXPECT_THAT([&] { rank.run(Kind::kAllReduce, {1}); },
                ThrowsMessage<JobFailed>(HasSubstr("the reason")));
    failed.count_down();
  });
}

TEST_P(ProcessSetTest, AStallIsReportedWithTheMissingRank) {
  std::promise<void> reported;
  std::once_flag once;
  options.stall_report = Seconds(0.05);
  options.report = [&](const std::string& text) {
    if (text.ends_with("rank 2 has not submitted allreduce 'x'.")) {
      std::call_once(once, [&] { reported.set_value(); });
    }
  };
  on_ranks([&](const Rank& rank) {
    if (rank.number == 2) reported.get_future().wait();
    EXPECT_THAT(rank.run(Kind::kAllReduce, {1}), ElementsAre(3));
  });
}

TEST_P(ProcessSetTest, ARankThatNeverCallsFailsAll) {
  options.stall_timeout = Seconds(0.5);
  std::latch failed(2);
  on_ranks([&](const Rank& rank) {
    if (rank.number == 2) failed.wait();
    EXPECT_THAT([&] { rank.run(Kind::kAllReduce, {1}); },
                ThrowsMessage<JobFailed>(HasSubstr("2 has not submitted allreduce 'x'")));
    if (rank.number != 2) failed.count_down();
  });
}

TEST_P(ProcessSetTest, TheTimelineShowsFusionAndTheCache) {
  const ScratchDirectory folder;
  options.timeline = std::make_shared<Timeline>();
  options.timeline->start(folder.path() / "trace.json", false);
  on_ranks([](const Rank& rank) {
    Values first{1};
    Values second{2, 3};
    Request request = request_for(Kind::kAllReduce, "pair", first);
    request.tensors.push_back({DType::kFloat32, {2}});
    for (int step = 0; step < 2; ++step) {
      rank.set.wait(*rank.set.submit(request, {in_place(first)[0], in_place(second)[0]}));
    }
    EXPECT_THAT(second, ElementsAre(18, 27));
  });
  options.timeline->stop();

  const json::object trace = parse_object("{\"events\": " + folder.read("trace.json") + "}");
  std::vector<std::string> spans;
  for (const json::value& event : array_of(trace.at("events"))) {
    if (event.at("ph") != "X") continue;
    const json::object& details = object_of(event.at("args"));
    spans.push_back(string_of(event.at("name")) + " " +
                    to_text(details.at(details.contains("cached") ? "cached" : "fused")));
  }
  EXPECT_THAT(spans, ElementsAre("NEGOTIATE_ALLREDUCE false", "ALLREDUCE 2",
                                 "NEGOTIATE_ALLREDUCE true", "ALLREDUCE 2"));
}

}  // namespace
}  // namespace ripstop::named
