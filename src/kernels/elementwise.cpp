#include "kernels/elementwise.h"

#include <fmt/format.h>

#include "kernels/half.h"
#include "ripstop/errors.h"

namespace ripstop {
namespace {

template <class T>
struct Native {
  using Storage = T;
  using Sum = T;
  static T widen(T value) { return value; }
  static T narrow(T value) { return value; }
};

template <class Type>
struct Loops {
  using Storage = Type::Storage;
  using Sum = Type::Sum;

  static void weigh(void* sum, const void* gradient, double weight, std::size_t count) {
    auto* out = static_cast<Sum*>(sum);
    const auto* in = static_cast<const Storage*>(gradient);
    const auto factor = static_cast<Sum>(weight);
#pragma omp simd
    for (std::size_t i = 0; i < count; ++i) out[i] = factor * Type::widen(in[i]);
  }

  static void add(void* sum, const void* left, const void* right, std::size_t count) {
    auto* out = static_cast<Sum*>(sum);
    const auto* a = static_cast<const Sum*>(left);
    const auto* b = static_cast<const Sum*>(right);
#pragma omp simd
    for (std::size_t i = 0; i < count; ++i) out[i] = a[i] + b[i];
  }

  static void average(void* gradient, const void* left, const void* right, double divisor,
                      std::size_t count) {
    auto* out = static_cast<Storage*>(gradient);
    const auto* a = static_cast<const Sum*>(left);
    const auto* b = static_cast<const Sum*>(right);
    const auto total = static_cast<Sum>(divisor);
    // NOLINTNEXTLINE(bugprone-branch-clone): the check does not look inside OpenMP loops.
    if (b == nullptr) {
#pragma omp simd
      for (std::size_t i = 0; i < count; ++i) out[i] = Type::narrow(a[i] / total);
    } else {
#pragma omp simd
      for (std::size_t i = 0; i < count; ++i) out[i] = Type::narrow((a[i] + b[i]) / total);
    }
  }
};

// Each of these inlines a loop into a function that the compiler vectorises for one target.
template <auto Loop>
struct Portable {
  template <class... Args>
  [[gnu::flatten]] static void run(Args... args) {
    Loop(args...);
  }
};

#ifdef __x86_64__
template <auto Loop>
struct Avx2 {
  template <class... Args>
  [[gnu::flatten, gnu::target("avx2")]] static void run(Args... args) {
    Loop(args...);
  }
};

template <auto Loop>
struct Avx512 {
  template <class... Args>
  [[gnu::flatten, gnu::target("avx512f,avx512bw,avx512vl")]] static void run(Args... args) {
    Loop(args...);
  }
};
#endif

template <class Type, template <auto> class Target>
Kernels compile() {
  return {.gradient_size = sizeof(typename Type::Storage),
          .sum_size = sizeof(typename Type::Sum),
          .weigh = &Target<&Loops<Type>::weigh>::run,
          .add = &Target<&Loops<Type>::add>::run,
          .average = &Target<&Loops<Type>::average>::run};
}

template <class Type>
Kernels select([[maybe_unused]] InstructionSet set) {
#ifdef __x86_64__
  if (set == InstructionSet::kAvx512) return compile<Type, Avx512>();
  if (set == InstructionSet::kAvx2) return compile<Type, Avx2>();
#endif
  return compile<Type, Portable>();
}

std::vector<InstructionSet> detect() {
  std::vector sets{InstructionSet::kPortable};
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2")) sets.push_back(InstructionSet::kAvx2);
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl")) {
    sets.push_back(InstructionSet::kAvx512);
  }
#endif
  return sets;
}

}  // namespace

std::string_view name_of(InstructionSet set) {
  if (set == InstructionSet::kAvx512) return "AVX-512";
  return set == InstructionSet::kAvx2 ? "AVX2" : "portable";
}

const std::vector<InstructionSet>& supported_instruction_sets() {
  static const std::vector<InstructionSet> sets = detect();
  return sets;
}

Kernels kernels_for(DType dtype, InstructionSet set) {
  switch (dtype) {
    case DType::kFloat16:
      return select<Float16>(set);
    case DType::kBFloat16:
      return select<BFloat16>(set);
    case DType::kFloat32:
      return select<Native<float>>(set);
    case DType::kFloat64:
      return select<Native<double>>(set);
    default:
      throw UsageError(fmt::format(
          "cannot sum gradients of type {}. Train the parameter as F16, BF16, F32 or F64.",
          name_of(dtype)));
  }
}

}  // namespace ripstop
