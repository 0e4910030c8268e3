// Tensors as the core sees them: memory that somebody else owns.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace ripstop {

enum class DType : std::uint8_t {
  kBool,
  kUInt8,
  kInt8,
  kUInt16,
  kInt16,
  kUInt32,
  kInt32,
  kUInt64,
  kInt64,
  kFloat8E4M3,
  kFloat8E5M2,
  kFloat16,
  kBFloat16,
  kFloat32,
  kFloat64,
  kComplex64,
};

/// Bytes per element.
std::size_t size_of(DType dtype);

/// The type's name in safetensors, such as "BF16".
std::string_view name_of(DType dtype);

/// The inverse of `name_of`. Throws FormatError for an unknown name.
DType dtype_named(std::string_view name);

/// A named, contiguous, row-major tensor in host memory. It does not own `data`.
struct Tensor {
  std::string name;
  DType dtype = DType::kFloat32;
  std::vector<std::int64_t> shape;
  const void* data = nullptr;

  /// Throws FormatError if an extent is negative or the size overflows.
  [[nodiscard]] std::span<const std::byte> bytes() const;
};

/// SHA-256 of their names, types, shapes and bits, in hexadecimal.
std::string digest_of(std::span<const Tensor> tensors);

/// A trainable parameter, as `rows` runs of `row_size` elements. Rows matter only to sparse
/// gradients; the order of elements is the caller's own, and the same on every worker.
struct Parameter {
  DType dtype = DType::kFloat32;  ///< One of the 16, 32 and 64-bit floating-point types.
  std::size_t rows = 1;
  std::size_t row_size = 0;

  bool operator==(const Parameter&) const = default;
};

enum class GradientForm : std::uint8_t { kAbsent, kDense, kSparse };

/// One micro-batch's gradient for one parameter, in the parameter's type. It owns nothing.
struct Gradient {
  GradientForm form = GradientForm::kAbsent;
  const void* data = nullptr;          ///< All rows if dense; if sparse, only those in `rows`.
  std::span<const std::int64_t> rows;  ///< Strictly ascending.
};

}  // namespace ripstop
