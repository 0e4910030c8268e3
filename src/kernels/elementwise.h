// The loops under the tree sum, compiled once for each instruction set.
//
// Each output element takes the same IEEE operations in the same order, whether it falls in a
// vector or in the scalar tail, so every instruction set and every slicing gives the same bits.
// That needs -ffp-contract=off and no -ffast-math; the build sets both.
#pragma once

#include <cstddef>

#include "kernels/instruction_set.h"
#include "ripstop/tensor.h"

namespace ripstop {

/// A block is at most this many elements, which stay in the L1 cache.
inline constexpr std::size_t kBlockElements = 1024;

/// Kernels for gradients of one type. Sums are kept as double for double, and else as float.
/// An output may be exactly one of the inputs of the same type, but may not overlap otherwise.
struct Kernels {
  std::size_t gradient_size;
  std::size_t sum_size;
  /// sum = weight * gradient
  void (*weigh)(void* sum, const void* gradient, double weight, std::size_t count);
  /// sum = left + right
  void (*add)(void* sum, const void* left, const void* right, std::size_t count);
  /// gradient = (left + right) / divisor, or left / divisor if `right` is null
  void (*average)(void* gradient, const void* left, const void* right, double divisor,
                  std::size_t count);
  /// Whether no bit of the gradient is set.
  bool (*all_zeros)(const void* gradient, std::size_t count);
};

/// Throws UsageError unless `dtype` is a 16, 32 or 64-bit floating-point type.
Kernels kernels_for(DType dtype, InstructionSet set = supported_instruction_sets().back());

}  // namespace ripstop
