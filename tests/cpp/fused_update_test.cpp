// Workers as threads of one process, so that TSan sees them share an update.
#include "worker/fused_update.h"

#include <random>
#include <thread>

#include <gtest/gtest.h>

#include "base/memory_valet.h"
#include "reference_sum.h"
#include "ripstop/errors.h"
#include "worker/subtree_sum.h"

namespace ripstop {
namespace {

constexpr std::array kParameters{Parameter{DType::kFloat32, 1, 5},
                                 Parameter{DType::kFloat32, 100, 90},
                                 Parameter{DType::kFloat32, 1, 2048}};
constexpr UpdateRule kAdam{UpdateMethod::kAdamW, 0.01, 0.1, 0.9, 0.99, 1e-8};
constexpr std::uint32_t kFoldedEngines = 3;
constexpr std::uint64_t kSteps = 6;

using Values = std::vector<std::vector<float>>;

/// Has memory and a clock, but no coordinator.
class MemoryLink : public Link {
 public:
  explicit MemoryLink(WorkerId worker) : welcome_{worker} {}

  [[nodiscard]] const Welcome& welcome() const override { return welcome_; }
  void send(const ToCoordinator& /*message*/) override {}
  ToWorker receive() override { throw Error("there is no coordinator"); }
  std::optional<ToWorker> poll() override { return std::nullopt; }
  [[nodiscard]] std::chrono::duration<double> now() const override {
    return std::chrono::steady_clock::now().time_since_epoch();
  }
  void pause(std::chrono::microseconds duration) override { std::this_thread::sleep_for(duration); }
  bool is_leader() override { return false; }
  void leave() noexcept override {}
  std::shared_ptr<const Buffer> open(BufferId /*id*/) override { return nullptr; }
  std::shared_ptr<const Buffer> allocate(std::size_t size) override {
    const SharedMemory& memory = memories_.emplace_back(size);
    const BufferId id{welcome_.worker, static_cast<std::uint32_t>(memories_.size())};
    auto buffer = std::make_shared<const Buffer>(Buffer{id, memory.mapping.bytes()});
    owned_[id] = buffer;
    return buffer;
  }

  [[nodiscard]] std::size_t allocations() const { return memories_.size(); }

  /// As `open` gives it to `reader`. Others' references do not keep a buffer from its pool.
  std::shared_ptr<const Buffer> lend(BufferId id, WorkerId reader) {
    auto own = owned_.at(id).lock();
    return reader == id.owner ? own : std::make_shared<const Buffer>(*own);
  }

 private:
  Welcome welcome_;
  std::deque<SharedMemory> memories_;
  std::map<BufferId, std::weak_ptr<const Buffer>> owned_;
};

/// Most blocks hold only zeros, and which do changes with each call.
Values random_gradients(std::mt19937& random) {
  Values gradients;
  for (const Parameter& parameter : kParameters) {
    auto& values = gradients.emplace_back(
        scattered_values<float>(parameter.rows * parameter.row_size, random));
    for (std::size_t at = 0; at < values.size(); at += kBlockElements) {
      if (random() % 4 == 0) continue;
      std::fill_n(&values[at], std::min(kBlockElements, values.size() - at), 0.0F);
    }
  }
  return gradients;
}

std::vector<Gradient> dense(const Values& values) {
  std::vector<Gradient> gradients;
  for (const auto& one : values) gradients.push_back({GradientForm::kDense, one.data()});
  return gradients;
}

class SubtreeSums : public testing::Test {
 protected:
  /// The next step's sum, in a buffer that earlier steps have used.
  std::shared_ptr<const Buffer> sum_step(bool early) {
    engines_.clear();
    for (std::uint32_t engine = 0; engine < kFoldedEngines; ++engine) {
      const auto gradients = dense(engines_.emplace_back(random_gradients(random_)));
      for (const std::size_t parameter : {2, 1}) {
        if (early)
          subtree_.add_early({0, kFoldedEngines}, engine, 2, parameter, gradients[parameter]);
      }
      subtree_.add({0, kFoldedEngines}, {engine, 2, gradients});
    }
    return subtree_.take();
  }

  void expect_plain_sum(const Buffer& sum) {
    for (std::size_t i = 0; i < kParameters.size(); ++i) {
      std::vector<float> expected(engines_[0][i].size());
      for (std::size_t j = 0; j < expected.size(); ++j) {
        expected[j] = ((2 * engines_[0][i][j]) + (2 * engines_[1][i][j])) + (2 * engines_[2][i][j]);
      }
      std::vector<float> actual(expected.size());
      layout_.mean(std::array{PartialSum{0, sum.bytes}}, {}, i, 1, actual.data());
      EXPECT_EQ(actual, expected);
    }
  }

  std::mt19937 random_{1};
  MemoryLink link_{100};
  GradientLayout layout_{kParameters};
  BufferPool pool_{link_};
  std::vector<Values> engines_;
  SubtreeSum subtree_{layout_, pool_};
};

TEST_F(SubtreeSums, BlocksOfZerosAndEarlyGradientsChangeNoBit) {
  for (int step = 0; step < 40; ++step) expect_plain_sum(*sum_step(step % 2 == 0));
}

TEST_F(SubtreeSums, ABufferThatHeldASliceIsNotTakenForZeros) {
  for (int step = 0; step < 20; ++step) {
    const auto sum = sum_step(false);
    expect_plain_sum(*sum);
    const auto other = sum_step(false);
    layout_.reduce_slice(std::array{PartialSum{0, other->bytes}}, 0, 1, sum->bytes);
  }
}

TEST_F(SubtreeSums, AWithdrawnGradientLeavesNoTrace) {
  const Values withdrawn = random_gradients(random_);
  subtree_.add_early({0, kFoldedEngines}, 0, 1, 1, dense(withdrawn)[1]);
  EXPECT_THROW(subtree_.add_early({0, kFoldedEngines}, 0, 1, 1, dense(withdrawn)[1]), UsageError);
  EXPECT_THROW(subtree_.add({0, kFoldedEngines}, {0, 5, dense(withdrawn)}), UsageError);
  subtree_.clear();
  expect_plain_sum(*sum_step(true));
}

struct Mate {
  explicit Mate(WorkerId worker) : session(std::make_unique<MemoryLink>(worker)) {
    for (const Parameter& parameter : kParameters) {
      weights.emplace_back(parameter.rows * parameter.row_size, 1.0F);
    }
    first = second = weights;
  }

  MemoryLink& link() { return dynamic_cast<MemoryLink&>(session.link()); }

  void update(const CommittedSums& gradient, const Offers& offers, std::uint64_t step) {
    const bool shared = fused.shared_among(offers);
    std::vector<ParameterUpdate> updates;
    for (std::size_t i = 0; i < weights.size(); ++i) {
      const Moments own{first[i].data(), second[i].data()};
      updates.push_back({weights[i].data(), kAdam, 0, step, shared ? Moments{} : own});
    }
    fused.run(gradient, offers, updates, {.clip_norm = 0.5});
    for (std::size_t i = 0; i < weights.size() && shared; ++i) {
      std::copy_n(fused.moment(i, 0), first[i].size(), first[i].begin());
      std::copy_n(fused.moment(i, 1), second[i].size(), second[i].begin());
    }
  }

  Session session;
  FusedUpdate fused{session};
  Values weights;
  Values first;
  Values second;
};

class FusedUpdates : public SubtreeSums {
 protected:
  /// The last worker is lost between its offer and its update at step `lost_at`.
  std::deque<Mate> train(WorkerId workers, std::uint64_t lost_at = kSteps) {
    random_.seed(1);
    std::deque<Mate> mates;
    for (WorkerId worker = 1; worker <= workers; ++worker) mates.emplace_back(worker);
    for (std::uint64_t step = 0; step < kSteps; ++step) {
      const auto sum = sum_step(false);
      const std::array sums{PartialSum{0, sum->bytes}};
      std::vector<Offers> offers(workers);
      for (WorkerId owner = 0; owner < workers - (step > lost_at ? 1 : 0); ++owner) {
        const BufferId id = mates[owner].fused.offer(kParameters, true).value();
        MemoryLink& link = mates[owner].link();
        for (WorkerId i = 0; i < workers; ++i) offers[i].push_back(link.lend(id, i + 1));
      }
      std::vector<std::jthread> threads;
      for (WorkerId i = 0; i < workers - (step >= lost_at ? 1 : 0); ++i) {
        threads.emplace_back([&, i] { mates[i].update({layout_, sums, 6}, offers[i], step); });
      }
    }
    return mates;
  }

  static void expect_equal(const Mate& mate, const Mate& alone) {
    EXPECT_EQ(mate.weights, alone.weights);
    EXPECT_EQ(mate.first, alone.first);
    EXPECT_EQ(mate.second, alone.second);
  }
};

TEST_F(FusedUpdates, AnyNumberOfWorkersEndsWithTheBitsOfOne) {
  const auto alone = train(1);
  for (const WorkerId workers : {2, 3, 5, 13}) {
    for (const Mate& mate : train(workers)) expect_equal(mate, alone.front());
  }
}

TEST_F(FusedUpdates, TheOthersFinishTheSliceOfALostWorker) {
  const auto alone = train(1);
  const auto mates = train(3, 2);
  expect_equal(mates[0], alone.front());
  expect_equal(mates[1], alone.front());
  EXPECT_NE(mates[2].weights, alone.front().weights);
}

TEST_F(FusedUpdates, LaterStepsAllocateNoSharedMemory) {
  auto alone = train(1);
  EXPECT_EQ(alone.front().link().allocations(), 1);
  EXPECT_EQ(link_.allocations(), 1);  // All three engines fold into one sum.
}

TEST_F(FusedUpdates, NeedAnOfferAndTheMoments) {
  Mate mate(1);
  const auto sum = sum_step(false);
  const std::array sums{PartialSum{0, sum->bytes}};
  EXPECT_THROW(mate.update({layout_, sums, 6}, {}, 0), UsageError);
  mate.fused.offer(kParameters, true);
  const std::vector<ParameterUpdate> bare(3, {mate.weights[1].data(), kAdam, 0, 1});
  EXPECT_THROW(mate.fused.run({layout_, sums, 6}, {}, bare, {}), UsageError);
  EXPECT_THROW(mate.fused.moment(0, 0), UsageError);
}

}  // namespace
}  // namespace ripstop
