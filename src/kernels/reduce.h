// The element-wise operations of all-reduce and reduce-scatter.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

#include "ripstop/tensor.h"

namespace ripstop {

enum class ReduceOp : std::uint8_t { kSum, kAverage, kProduct, kMin, kMax, kAnd, kOr, kXor };

std::string_view name_of(ReduceOp op);

/// Folds `count` elements of one or more `inputs`, from first to last, into `out`, which may be
/// exactly one of them. 16-bit floats are folded as float and rounded once, integers wrap around,
/// and a NaN wins a minimum or a maximum.
using Reducer = void (*)(std::span<const std::byte* const> inputs, std::size_t count,
                         std::byte* out);

/// Throws UsageError for an average of integers, a bitwise operation on floats, and for 8-bit
/// floats and complex numbers.
Reducer reducer_for(DType dtype, ReduceOp op);

}  // namespace ripstop
