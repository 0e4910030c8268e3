#include "kernels/scale.h"

#include <algorithm>
#include <cstdint>
#include <limits>
#include <type_traits>

#include "kernels/numbers.h"

namespace ripstop {
namespace {

template <class Type, class Change>
void transform(std::span<const std::byte> in, std::byte* out, Change change) {
  using Storage = Type::Storage;
  const auto* from = reinterpret_cast<const Storage*>(in.data());
  auto* to = reinterpret_cast<Storage*>(out);
  const std::size_t count = in.size() / sizeof(Storage);
#pragma omp simd
  for (std::size_t i = 0; i < count; ++i) to[i] = Type::narrow(change(Type::widen(from[i])));
}

template <class T>
T saturated(double value) {
  using Limits = std::numeric_limits<T>;
  if (value >= static_cast<double>(Limits::max())) return Limits::max();
  return value <= static_cast<double>(Limits::min()) ? Limits::min() : static_cast<T>(value);
}

}  // namespace

void scale(DType dtype, std::span<const std::byte> in, std::byte* out, double factor,
           std::size_t divisor) {
  if (factor == 1 && divisor == 1) {
    if (in.data() != out) std::ranges::copy(in, out);
    return;
  }
  visit_float(dtype, [&]<class Type>(Type) {
    using Sum = Type::Sum;
    transform<Type>(in, out,
                    [by = static_cast<Sum>(factor), over = static_cast<Sum>(divisor)](Sum value) {
                      return value * by / over;
                    });
  });
  visit_integer(dtype, [&]<class T>(Plain<T>) {
    using Wide = std::conditional_t<std::is_signed_v<T>, std::int64_t, std::uint64_t>;
    transform<Plain<T>>(in, out, [=](T value) {
      // A double does not hold every 64-bit integer.
      if (factor == 1) return static_cast<T>(value / static_cast<Wide>(divisor));
      return saturated<T>(static_cast<double>(value) * factor / static_cast<double>(divisor));
    });
  });
}

void fill_neutral(DType dtype, ReduceOp op, std::span<std::byte> out) {
  const auto fill = [&]<class Type>(Type) {
    using Limits = std::numeric_limits<typename Type::Sum>;
    typename Type::Sum value = op == ReduceOp::kProduct ? 1 : 0;
    if (op == ReduceOp::kMin) value = Limits::has_infinity ? Limits::infinity() : Limits::max();
    if (op == ReduceOp::kMax) value = Limits::has_infinity ? -Limits::infinity() : Limits::min();
    std::fill_n(reinterpret_cast<Type::Storage*>(out.data()), out.size() / size_of(dtype),
                Type::narrow(value));
  };
  if (visit_float(dtype, fill) || visit_integer(dtype, fill)) return;
  const bool truth = op == ReduceOp::kProduct || op == ReduceOp::kMin;
  std::ranges::fill(out, static_cast<std::byte>(truth));
}

}  // namespace ripstop
