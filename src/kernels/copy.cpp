#include "kernels/copy.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

#include <algorithm>
#include <cstdint>
#include <cstring>

#include "kernels/vectorise.h"

namespace ripstop {
namespace {

#ifdef __x86_64__
/// Copies all but a short tail, and returns how many bytes that was.
[[gnu::target("avx2")]] std::size_t copy_lines(std::span<const std::byte> from, std::byte* to) {
  using HalfLine = char __attribute__((vector_size(32)));
  std::size_t done = 0;
  for (; done + kAheadBytes < from.size(); done += 2 * sizeof(HalfLine)) {
    __builtin_prefetch(&from[done + kAheadBytes], 0, 2);
    for (const std::size_t at : {done, done + sizeof(HalfLine)}) {
      HalfLine half;
      std::memcpy(&half, &from[at], sizeof half);
      std::memcpy(to + at, &half, sizeof half);
    }
  }
  return done;
}

/// Likewise, but nothing unless `to` is aligned.
[[gnu::target("avx2")]] std::size_t stream_lines(std::span<const std::byte> from, std::byte* to) {
  if (reinterpret_cast<std::uintptr_t>(to) % sizeof(__m256i) != 0) return 0;
  std::size_t done = 0;
  for (; done + sizeof(__m256i) <= from.size(); done += sizeof(__m256i)) {
    read_ahead(&from[done]);
    __m256i half;
    std::memcpy(&half, &from[done], sizeof half);
    _mm256_stream_si256(reinterpret_cast<__m256i*>(to + done), half);
  }
  _mm_sfence();  // Or a later release would not cover these stores.
  return done;
}
#endif

}  // namespace

void copy_shared(std::span<const std::byte> from, std::byte* to) {
  std::size_t done = 0;
#ifdef __x86_64__
  if (supported_instruction_sets().back() != InstructionSet::kPortable) done = copy_lines(from, to);
#endif
  std::ranges::copy(from.subspan(done), to + done);
}

void copy_streaming(std::span<const std::byte> from, std::byte* to) {
  std::size_t done = 0;
#ifdef __x86_64__
  if (supported_instruction_sets().back() != InstructionSet::kPortable) {
    done = stream_lines(from, to);
  }
#endif
  std::ranges::copy(from.subspan(done), to + done);
}

}  // namespace ripstop
