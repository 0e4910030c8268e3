// A toy model in which any wrong sample, seed, buffer or order of addition changes the final bits.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <vector>

#include "ripstop/job.h"

namespace ripstop::simulation {

/// A dense parameter that is cut into slices, a sparse one, and one that is often unused.
inline constexpr std::array<Parameter, 3> kParameters{
    {{DType::kFloat32, 1, 130}, {DType::kFloat32, 6, 2}, {DType::kFloat32, 1, 3}}};
inline constexpr std::size_t kSparseParameter = 1;

/// One parameter's gradient, by row. It is absent if it has none.
using Rows = std::map<std::int64_t, std::vector<float>>;
using Gradients = std::array<Rows, kParameters.size()>;

struct Output {
  double weight = 0;
  double loss = 0;
  Gradients gradients;
  std::uint64_t buffer = 0;
  std::vector<std::uint64_t> predictions;  ///< One for each sample.
};

/// What a pass gives to every worker.
struct Total {
  double loss = 0;
  Gradients gradients;
  std::uint64_t buffer = 0;
  std::vector<std::uint64_t> predictions;

  /// Of the loss and the predictions.
  [[nodiscard]] std::uint64_t digest() const;
};

/// A second set of the dense weights, trained by SGD with momentum.
class FusedWeights {
 public:
  FusedWeights();

  void update(Job& job);
  /// What `update` must do to one parameter, given the sum of its weighted gradients.
  void update_plainly(std::size_t parameter, std::span<const float> sum, double weight);
  [[nodiscard]] std::uint64_t digest() const;

  void add_to(Snapshot& snapshot) const;
  void restore(const Snapshot& snapshot);

 private:
  struct Part {
    std::vector<float> weights;
    std::vector<float> momentum;
    const float* lent = nullptr;  // The momentum, while the Job holds it.
    std::uint64_t steps = 0;
  };

  std::array<Part, kParameters.size()> parts_;
};

class Model : public State {
 public:
  Model();

  [[nodiscard]] Output compute(const MicroBatch& batch, std::optional<double> weight) const;
  void update(const Total& total, std::uint64_t seed);
  /// Makes all that follows depend on `value`.
  void absorb(std::uint64_t value);
  [[nodiscard]] std::uint64_t digest() const;

  Snapshot capture() override;
  void restore(const Snapshot& snapshot) override;

  /// How often each sample has been committed in this epoch. It is carried, but not in `digest`.
  std::vector<std::uint8_t> uses;
  FusedWeights fused;

 private:
  std::array<std::vector<float>, kParameters.size()> weights_;
  std::uint64_t buffer_ = 0;
  std::uint64_t history_ = 0;
};

}  // namespace ripstop::simulation
