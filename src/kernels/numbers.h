// The element types that kernels compute with: how each is stored, and what it is summed as.
#pragma once

#include <cstdint>

#include "kernels/half.h"
#include "ripstop/tensor.h"

namespace ripstop {

/// A type that the processor computes in directly, with the interface of the 16-bit floats.
template <class T>
struct Plain {
  using Storage = T;
  using Sum = T;
  static T widen(T value) { return value; }
  static T narrow(T value) { return value; }
};

/// Calls `visit` with a value of the type for `dtype`. Returns false if it is none of these floats.
template <class Visit>
bool visit_float(DType dtype, Visit visit) {
  const auto when = [&](DType name, auto type) { return dtype == name && (visit(type), true); };
  return when(DType::kFloat32, Plain<float>{}) || when(DType::kFloat64, Plain<double>{}) ||
         when(DType::kFloat16, Float16{}) || when(DType::kBFloat16, BFloat16{});
}

/// The same for integers.
template <class Visit>
bool visit_integer(DType dtype, Visit visit) {
  const auto when = [&]<class T>(DType name, T) {
    return dtype == name && (visit(Plain<T>{}), true);
  };
  return when(DType::kUInt8, std::uint8_t{}) || when(DType::kInt8, std::int8_t{}) ||
         when(DType::kUInt16, std::uint16_t{}) || when(DType::kInt16, std::int16_t{}) ||
         when(DType::kUInt32, std::uint32_t{}) || when(DType::kInt32, std::int32_t{}) ||
         when(DType::kUInt64, std::uint64_t{}) || when(DType::kInt64, std::int64_t{});
}

inline bool is_float(DType dtype) {
  return visit_float(dtype, [](auto) {});
}

}  // namespace ripstop
