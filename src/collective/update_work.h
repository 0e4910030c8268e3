// The arithmetic of a fused update, in blocks that any worker may do in any order.
#pragma once

#include <cstddef>
#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "collective/gradient_sum.h"
#include "kernels/optimizers.h"
#include "ripstop/update.h"

namespace ripstop {

/// Numbers the blocks of all parameters in a row. Each parameter begins a new block.
class BlockGrid {
 public:
  struct Block {
    std::size_t parameter;
    std::size_t begin;  ///< The first element, within the parameter.
    std::size_t count;
  };

  BlockGrid() = default;
  explicit BlockGrid(std::span<const Parameter> parameters);

  [[nodiscard]] std::size_t size() const { return firsts_.back(); }
  /// The parameter's first block, or for one past the last parameter, `size`.
  [[nodiscard]] std::size_t first_of(std::size_t parameter) const { return firsts_.at(parameter); }
  [[nodiscard]] std::size_t elements_of(std::size_t parameter) const {
    return elements_.at(parameter);
  }
  [[nodiscard]] Block at(std::size_t block) const;

  bool operator==(const BlockGrid&) const = default;

 private:
  std::vector<std::size_t> firsts_{0};
  std::vector<std::size_t> elements_;
};

/// One parameter's part of the square of a gradient's norm.
struct Square {
  std::uint32_t place;
  std::uint32_t optimizer;
  double value;
};

/// A step's committed gradient.
struct CommittedSums {
  const GradientLayout& layout;
  std::span<const PartialSum> sums;
  double weight;
  /// With a split model: takes this stage's squares, and gives those of all in order of place.
  std::function<std::vector<Square>(const std::vector<Square>&)> gather;
};

class UpdateWork {
 public:
  /// All arguments must outlive it. Throws UsageError for a gradient that is sparse or not float32.
  UpdateWork(const BlockGrid& grid, const CommittedSums& gradient,
             std::span<const ParameterUpdate> updates, const UpdateOptions& options);

  [[nodiscard]] bool needs_norms() const { return options_.clip_norm || options_.loss_scale; }
  /// The block's part of the square of the norm, before any scaling.
  double measure(std::size_t block);

  /// Decides on clipping and skipping, from `measure` of every block if it `needs_norms`.
  UpdateOutcome settle(std::span<const double> squares);

  // After `settle`

  /// Updates the block's weights. Moments that get no update are copied, unless `after` is
  /// `before`.
  void advance(const BlockGrid::Block& block, Moments before, Moments after, float* delta);
  /// Updates them from the `delta` that another worker's `advance` has written.
  void apply(std::size_t block, const float* delta) const;

 private:
  struct Part {
    std::optional<Blocks> gradient;
    std::vector<float> total;  // Only if some terms are sparse.
    std::optional<Stepper> stepper;
  };

  Addends gradient_of(const BlockGrid::Block& block);

  const BlockGrid& grid_;
  const CommittedSums& gradient_;
  std::span<const ParameterUpdate> updates_;
  const UpdateOptions& options_;
  Kernels kernels_ = kernels_for(DType::kFloat32);
  std::vector<Part> parts_;
  alignas(64) std::array<float, kBlockElements> scratch_{};
};

}  // namespace ripstop
