#include "ripstop/tensor.h"

#include <array>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "base/fd.h"
#include "base/hash.h"
#include "ripstop/errors.h"

namespace ripstop {
namespace {

struct DTypeInfo {
  std::string_view name;
  std::size_t size;
};

// In the order of DType.
constexpr auto kDTypes = std::to_array<DTypeInfo>({
    {"BOOL", 1},
    {"U8", 1},
    {"I8", 1},
    {"U16", 2},
    {"I16", 2},
    {"U32", 4},
    {"I32", 4},
    {"U64", 8},
    {"I64", 8},
    {"F8_E4M3", 1},
    {"F8_E5M2", 1},
    {"F16", 2},
    {"BF16", 2},
    {"F32", 4},
    {"F64", 8},
    {"C64", 8},
});

}  // namespace

std::size_t size_of(DType dtype) {
  return kDTypes.at(static_cast<std::size_t>(dtype)).size;
}

std::string_view name_of(DType dtype) {
  return kDTypes.at(static_cast<std::size_t>(dtype)).name;
}

DType dtype_named(std::string_view name) {
  for (std::size_t i = 0; i < kDTypes.size(); ++i) {
    if (kDTypes[i].name == name) return static_cast<DType>(i);
  }
  throw FormatError(fmt::format("unknown tensor type {}", name));
}

std::span<const std::byte> Tensor::bytes() const {
  std::size_t size = size_of(dtype);
  for (const std::int64_t extent : shape) {
    if (extent < 0 || __builtin_mul_overflow(size, static_cast<std::size_t>(extent), &size)) {
      throw FormatError(fmt::format("tensor {} has an impossible shape", name));
    }
  }
  return {static_cast<const std::byte*>(data), size};
}

std::string digest_of(std::span<const Tensor> tensors) {
  std::string lines;
  for (const Tensor& tensor : tensors) {
    lines += fmt::format("{} {} [{}] {}\n", tensor.name, name_of(tensor.dtype),
                         fmt::join(tensor.shape, ", "), sha256(tensor.bytes()));
  }
  return sha256(bytes_of(lines));
}

}  // namespace ripstop
