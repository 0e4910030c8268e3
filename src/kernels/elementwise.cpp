#include "kernels/elementwise.h"

#include <algorithm>
#include <functional>

#include <fmt/format.h>

#include "kernels/numbers.h"
#include "kernels/vectorise.h"
#include "ripstop/errors.h"

namespace ripstop {
namespace {

template <class Type>
struct Loops {
  using Storage = Type::Storage;
  using Sum = Type::Sum;

  static void weigh(void* sum, const void* gradient, double weight, std::size_t count) {
    auto* out = static_cast<Sum*>(sum);
    const auto* in = static_cast<const Storage*>(gradient);
    const auto factor = static_cast<Sum>(weight);
    for_each_element(count, [=](std::size_t i) { out[i] = factor * Type::widen(in[i]); }, in, out);
  }

  static void add(void* sum, const void* left, const void* right, std::size_t count) {
    auto* out = static_cast<Sum*>(sum);
    const auto* a = static_cast<const Sum*>(left);
    const auto* b = static_cast<const Sum*>(right);
    for_each_element(count, [=](std::size_t i) { out[i] = a[i] + b[i]; }, a, b, out);
  }

  static void average(void* gradient, const void* left, const void* right, double divisor,
                      std::size_t count) {
    auto* out = static_cast<Storage*>(gradient);
    const auto* a = static_cast<const Sum*>(left);
    const auto* b = static_cast<const Sum*>(right);
    const auto total = static_cast<Sum>(divisor);
    if (b == nullptr) {
      for_each_element(count, [=](std::size_t i) { out[i] = Type::narrow(a[i] / total); }, a, out);
    } else {
      for_each_element(
          count, [=](std::size_t i) { out[i] = Type::narrow((a[i] + b[i]) / total); }, a, b, out);
    }
  }

  static bool all_zeros(const void* gradient, std::size_t count) {
    constexpr std::size_t kLineBytes = 64;
    constexpr std::size_t kRunBytes = 4 * kLineBytes;
    const auto* bytes = static_cast<const unsigned char*>(gradient);
    const std::size_t size = count * sizeof(Storage);
    std::size_t done = 0;
    for (; done + kRunBytes <= size; done += kRunBytes) {
      for (std::size_t at = 0; at < kRunBytes; at += kLineBytes) {
        read_ahead(bytes + done + at, 2 * kAheadBytes);
      }
      unsigned char bits = 0;
      for (std::size_t at = 0; at < kRunBytes; ++at) bits |= bytes[done + at];
      if (bits != 0) return false;
    }
    return std::all_of(bytes + done, bytes + size, std::logical_not{});
  }
};

template <class Type>
Kernels select(InstructionSet set) {
  return {.gradient_size = sizeof(typename Type::Storage),
          .sum_size = sizeof(typename Type::Sum),
          .weigh = compiled_for<&Loops<Type>::weigh>(set),
          .add = compiled_for<&Loops<Type>::add>(set),
          .average = compiled_for<&Loops<Type>::average>(set),
          .all_zeros = compiled_for<&Loops<Type>::all_zeros>(set)};
}

}  // namespace

Kernels kernels_for(DType dtype, InstructionSet set) {
  Kernels kernels{};
  if (visit_float(dtype, [&]<class Type>(Type) { kernels = select<Type>(set); })) return kernels;
  throw UsageError(
      fmt::format("cannot sum gradients of type {}. Train the parameter as F16, BF16, F32 or F64.",
                  name_of(dtype)));
}

}  // namespace ripstop
