// What a rank asks for, and whether the requests of all ranks fit together.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "kernels/reduce.h"
#include "ripstop/tensor.h"

namespace ripstop {

constexpr DType last_of(DType /*any*/) {
  return DType::kComplex64;
}

}  // namespace ripstop

namespace ripstop::named {

enum class Kind : std::uint8_t {
  kAllReduce,
  kAllGather,  ///< Along the first dimension, in which ranks may differ.
  kBroadcast,
  kAllToAll,       ///< Likewise.
  kReduceScatter,  ///< Rows that do not divide evenly go to the first ranks.
  kBarrier,
  kJoin,  ///< Stands in for this rank in the others' operations, until all have joined.
};

enum class Reduction : std::uint8_t { kAverage, kSum, kAdasum, kMin, kMax, kProduct };

// For net/wire.h.
constexpr Kind last_of(Kind /*any*/) {
  return Kind::kJoin;
}
constexpr Reduction last_of(Reduction /*any*/) {
  return Reduction::kProduct;
}

std::string_view name_of(Kind kind);
std::string_view name_of(Reduction reduction);

struct Layout {
  DType dtype = DType::kFloat32;
  std::vector<std::int64_t> shape;

  /// A scalar counts as one row.
  [[nodiscard]] std::size_t rows() const;
  [[nodiscard]] std::size_t row_bytes() const;
  [[nodiscard]] std::size_t bytes() const { return rows() * row_bytes(); }
  [[nodiscard]] Layout with_rows(std::size_t rows) const;

  bool operator==(const Layout&) const = default;
};

struct Request {
  Kind kind = Kind::kAllReduce;
  /// Requests match by this. Those without one match in the order in which each rank makes them.
  std::string name;
  std::vector<Layout> tensors;  ///< Several are a group, which is ready only as a whole.
  Reduction reduction = Reduction::kSum;
  double prescale = 1;
  double postscale = 1;
  int root = 0;                      ///< By its rank in the whole job.
  std::vector<std::int64_t> splits;  ///< The rows for each rank. If empty, equal shares.

  /// Such as "allreduce 'loss'".
  [[nodiscard]] std::string label() const;

  bool operator==(const Request&) const = default;
};

/// One for each rank, with null for a rank that has joined.
using Requests = std::vector<std::shared_ptr<const Request>>;

/// The kernel's part in a reduction. It sums integers for an average, and leaves the division.
ReduceOp fold_for(Reduction reduction, DType dtype);

/// Fills in what `request` leaves open. Throws UsageError if no other ranks could make it right.
/// Here and below, `ranks` are the members of the process set, by their ranks in the whole job.
void complete(Request& request, std::span<const int> ranks);

/// Why `requests` cannot run together, or empty if they can.
std::string objection_to(const Requests& requests, std::span<const int> ranks);

}  // namespace ripstop::named
