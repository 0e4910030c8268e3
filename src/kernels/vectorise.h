// What the kernels' sources share: one loop, compiled for each instruction set.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/instruction_set.h"

namespace ripstop {

inline constexpr std::size_t kLanes = 16;
inline constexpr std::uintptr_t kAheadBytes = 1024;

/// The processor's own prefetcher stops at each page. The address may come to lie past the end.
inline void read_ahead(const void* place, std::uintptr_t distance_bytes = kAheadBytes) {
  const std::uintptr_t address = reinterpret_cast<std::uintptr_t>(place) + distance_bytes;
  __builtin_prefetch(reinterpret_cast<const void*>(address));  // NOLINT(performance-no-int-to-ptr)
}

/// Calls `body(i)` for each element, in vectors, and reads ahead in `streams`.
template <class Body, class... Ts>
void for_each_element(std::size_t count, Body body, const Ts*... streams) {
  std::size_t done = 0;
  for (; done + kLanes <= count; done += kLanes) {
    (read_ahead(streams + done), ...);
#pragma omp simd
    for (std::size_t lane = 0; lane < kLanes; ++lane) body(done + lane);
  }
  for (; done < count; ++done) body(done);
}

// Each of these inlines a loop into a function that the compiler vectorises for one target.
template <auto Loop>
struct Portable {
  template <class... Args>
  [[gnu::flatten]] static auto run(Args... args) -> decltype(Loop(args...)) {
    return Loop(args...);
  }
};

#ifdef __x86_64__
template <auto Loop>
struct Avx2 {
  template <class... Args>
  [[gnu::flatten, gnu::target("avx2")]] static auto run(Args... args) -> decltype(Loop(args...)) {
    return Loop(args...);
  }
};

template <auto Loop>
struct Avx512 {
  template <class... Args>
  [[gnu::flatten, gnu::target("avx512f,avx512bw,avx512vl")]] static auto run(Args... args)
      -> decltype(Loop(args...)) {
    return Loop(args...);
  }
};
#endif

/// The function `Loop`, compiled for `set`.
template <auto Loop>
decltype(Loop) compiled_for([[maybe_unused]] InstructionSet set) {
#ifdef __x86_64__
  if (set == InstructionSet::kAvx512) return &Avx512<Loop>::run;
  if (set == InstructionSet::kAvx2) return &Avx2<Loop>::run;
#endif
  return &Portable<Loop>::run;
}

}  // namespace ripstop
