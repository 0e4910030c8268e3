// What happens to a rank's terms before and after a reduction.
#pragma once

#include <cstddef>
#include <span>

#include "kernels/reduce.h"
#include "ripstop/tensor.h"

namespace ripstop {

/// out = in * factor / divisor, where `out` may be exactly `in`. Integers are rounded towards zero,
/// and stop at the ends of their range. Any type may be scaled by 1 / 1, and only numbers by more.
void scale(DType dtype, std::span<const std::byte> in, std::byte* out, double factor,
           std::size_t divisor = 1);

/// Fills `out` with the term that changes nothing in a sum, product, minimum or maximum.
void fill_neutral(DType dtype, ReduceOp op, std::span<std::byte> out);

}  // namespace ripstop
