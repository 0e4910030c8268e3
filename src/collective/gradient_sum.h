// A model's gradients, summed over subtrees of engines in shared buffers.
//
// Cost per worker and step, for N bytes of gradient, P partial sums and W workers: each engine
// writes N once. Then either every worker reads P * N, or each reduces one slice (P * N / W) and
// reads all the slices (N), which is the traffic of an ordinary all-reduce.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "collective/blocks.h"
#include "ripstop/tensor.h"

namespace ripstop {

/// The weighted sum of the subtree that starts at `engine`, as `GradientLayout` arranges it.
struct PartialSum {
  std::uint32_t engine = 0;
  std::span<const std::byte> bytes;
};

/// What one engine computed.
struct WeightedGradients {
  std::uint32_t engine = 0;
  double weight = 0;                    ///< Zero leaves the engine out.
  std::span<const Gradient> gradients;  ///< One for each parameter.
};

struct WeightedGradient {
  std::uint32_t engine = 0;
  double weight = 0;
  Gradient gradient;
};

/// Bytes within a partial sum.
struct Extent {
  std::size_t offset = 0;
  std::size_t size = 0;
};

/// The arrangement of a partial sum: a header with each parameter's form and number of sparse rows;
/// each parameter's sums; each one's row numbers; and the marks of blocks.h. Sparse rows lie where
/// they would in a dense sum, so only the pages in use are ever touched. A buffer for partial sums
/// must serve one layout only, or its marks would lie.
///
/// Lists of partial sums are in ascending order of engine.
class GradientLayout {
 public:
  explicit GradientLayout(std::span<const Parameter> parameters);

  [[nodiscard]] std::size_t size_bytes() const { return size_bytes_; }
  [[nodiscard]] std::size_t header_bytes() const;
  [[nodiscard]] std::uint64_t digest() const { return digest_; }
  [[nodiscard]] std::size_t parameters() const { return entries_.size(); }
  [[nodiscard]] const Parameter& parameter(std::size_t index) const {
    return entries_.at(index).parameter;
  }

  /// Writes the tree sum of `earlier` and `latest` to `out`, which may be the first of `earlier`.
  void fold(std::span<const PartialSum> earlier, const WeightedGradients& latest,
            std::span<std::byte> out) const;

  /// The same for one parameter. Threads may fold different parameters at once.
  void fold(std::span<const PartialSum> earlier, std::size_t parameter,
            const WeightedGradient& latest, std::span<std::byte> out) const;

  /// Writes slice `index` of `count` of the tree sum of each wholly dense parameter to `out`.
  void reduce_slice(std::span<const PartialSum> sums, std::uint32_t index, std::uint32_t count,
                    std::span<std::byte> out) const;

  /// Dense if any of `sums` is; else sparse if any is; else absent.
  [[nodiscard]] GradientForm form(std::span<const PartialSum> sums, std::size_t parameter) const;

  /// The parameter's terms, if it has some and all are dense.
  [[nodiscard]] std::optional<Blocks> blocks(std::span<const PartialSum> sums,
                                             std::size_t parameter) const;

  /// The rows of a sparse total, ascending.
  [[nodiscard]] std::vector<std::int64_t> rows(std::span<const PartialSum> sums,
                                               std::size_t parameter) const;

  /// Writes the total over `divisor`: all rows if dense, else only `rows`. `slices` holds the
  /// output of every `reduce_slice` in order, or is empty.
  void mean(std::span<const PartialSum> sums, std::span<const std::span<const std::byte>> slices,
            std::size_t parameter, double divisor, void* out) const;

  // Between hosts. A parameter is regular if it is dense in some of `sums` and sparse in none.
  // Which are follows from the headers alone.

  /// Throws FormatError unless `sum` begins with a header that this layout could have written.
  void check_header(const PartialSum& sum) const;

  /// Part `index` of `count` of the regular parameters' sums.
  [[nodiscard]] std::vector<Extent> part(std::span<const PartialSum> sums, std::uint32_t index,
                                         std::uint32_t count) const;

  /// Writes a partial sum over all of `sums`, but of the regular parameters only `part`.
  void reduce_part(std::span<const PartialSum> sums, std::span<const Extent> part,
                   std::span<std::byte> out) const;

  /// The row numbers that `sum` has for sparse parameters.
  [[nodiscard]] std::vector<Extent> row_numbers(const PartialSum& sum) const;

  /// What `sum`, which is among `sums`, has for parameters that are not regular. Throws FormatError
  /// for bad row numbers.
  [[nodiscard]] std::vector<Extent> irregular(std::span<const PartialSum> sums,
                                              const PartialSum& sum) const;

 private:
  struct Entry {
    Parameter parameter;
    Kernels kernels;
    std::size_t rows_offset;
    std::size_t data_offset;
    std::size_t data_size;  // With the padding.
    std::size_t marks_offset = 0;
  };
  class Operands;

  [[nodiscard]] Operands operands(std::span<const PartialSum> sums, std::size_t parameter) const;

  void write_sum(std::size_t parameter, const Operands& all, std::span<std::byte> out) const;

  /// For whoever writes the parameter's sums other than through `Blocks`.
  static void clear_marks(const Entry& entry, std::span<std::byte> out);

  std::vector<Entry> entries_;
  std::uint64_t digest_ = 0;
  std::size_t size_bytes_ = 0;
};

}  // namespace ripstop
