#include "kernels/reduce.h"

#include <algorithm>
#include <array>
#include <type_traits>

#include <fmt/format.h>

#include "kernels/instruction_set.h"
#include "kernels/numbers.h"
#include "ripstop/errors.h"

namespace ripstop {
namespace {

using enum ReduceOp;
using Inputs = std::span<const std::byte* const>;

template <ReduceOp Op, class T>
T combine(T a, T b) {
  if constexpr (Op == kMin || Op == kMax) {
    bool second = Op == kMin ? b < a : a < b;
    if constexpr (std::is_floating_point_v<T>) second |= __builtin_isnan(b) != 0;
    return second ? b : a;
  } else if constexpr (Op == kProduct) {
    return static_cast<T>(1U * a * b);  // Short integers would else be promoted to a signed one.
  } else if constexpr (Op == kAnd) {
    return a & b;
  } else if constexpr (Op == kOr) {
    return a | b;
  } else if constexpr (Op == kXor) {
    return a ^ b;
  } else {
    return static_cast<T>(a + b);
  }
}

template <class Type, ReduceOp Op>
[[gnu::flatten]] void fold(Inputs inputs, std::size_t count, std::byte* output) {
  using Storage = Type::Storage;
  using Sum = Type::Sum;
  const auto input = [&](std::size_t i) { return reinterpret_cast<const Storage*>(inputs[i]); };
  const auto finish = [terms = static_cast<Sum>(inputs.size())](Sum value) {
    return Type::narrow(Op == kAverage ? static_cast<Sum>(value / terms) : value);
  };
  auto* out = reinterpret_cast<Storage*>(output);

  if (inputs.size() == 2) {
    const Storage* a = input(0);
    const Storage* b = input(1);
#pragma omp simd
    for (std::size_t i = 0; i < count; ++i) {
      out[i] = finish(combine<Op>(Type::widen(a[i]), Type::widen(b[i])));
    }
    return;
  }
  std::array<Sum, 4096 / sizeof(Sum)> block;  // Stays in the L1 cache.
  for (std::size_t start = 0; start < count; start += block.size()) {
    const std::size_t length = std::min(block.size(), count - start);
    const Storage* in = input(0) + start;
    for (std::size_t i = 0; i < length; ++i) block[i] = Type::widen(in[i]);
    for (std::size_t term = 1; term < inputs.size(); ++term) {
      in = input(term) + start;
      for (std::size_t i = 0; i < length; ++i) block[i] = combine<Op>(block[i], Type::widen(in[i]));
    }
    for (std::size_t i = 0; i < length; ++i) out[start + i] = finish(block[i]);
  }
}

#ifdef __x86_64__
template <class Type, ReduceOp Op>
[[gnu::flatten, gnu::target("avx2")]] void fold_avx2(Inputs inputs, std::size_t count,
                                                     std::byte* output) {
  fold<Type, Op>(inputs, count, output);
}
#endif

/// The loop for `op` if it is one of `Ops`, and else null.
template <class Type, ReduceOp... Ops>
Reducer among(ReduceOp op) {
  Reducer found = nullptr;
  ((found = op == Ops ? &fold<Type, Ops> : found), ...);
#ifdef __x86_64__
  if constexpr (std::is_floating_point_v<typename Type::Sum>) {
    if (supported_instruction_sets().back() != InstructionSet::kPortable) {
      ((found = op == Ops ? &fold_avx2<Type, Ops> : found), ...);
    }
  }
#endif
  return found;
}

template <class Type>
Reducer for_floats(ReduceOp op) {
  return among<Type, kSum, kAverage, kProduct, kMin, kMax>(op);
}

/// Only comparisons see the sign. The rest is done unsigned, where overflow is defined.
template <class T>
Reducer for_integers(ReduceOp op) {
  if (op == kMin || op == kMax) return among<Plain<T>, kMin, kMax>(op);
  return among<Plain<std::make_unsigned_t<T>>, kSum, kProduct, kAnd, kOr, kXor>(op);
}

Reducer find(DType dtype, ReduceOp op) {
  if (dtype == DType::kBool) return for_integers<std::uint8_t>(op == kSum ? kOr : op);
  Reducer found = nullptr;
  visit_float(dtype, [&]<class Type>(Type) { found = for_floats<Type>(op); });
  visit_integer(dtype, [&]<class T>(Plain<T>) { found = for_integers<T>(op); });
  return found;
}

}  // namespace

std::string_view name_of(ReduceOp op) {
  static constexpr auto kNames = std::to_array<std::string_view>(
      {"SUM", "AVG", "PRODUCT", "MIN", "MAX", "BAND", "BOR", "BXOR"});
  return kNames.at(static_cast<std::size_t>(op));
}

Reducer reducer_for(DType dtype, ReduceOp op) {
  if (const Reducer reducer = find(dtype, op)) return reducer;
  throw UsageError(fmt::format("{} is not defined for tensors of type {}. Convert the tensor.",
                               name_of(op), name_of(dtype)));
}

}  // namespace ripstop
