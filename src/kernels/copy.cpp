#include "kernels/copy.h"

#include <algorithm>
#include <cstring>

#include "kernels/elementwise.h"

namespace ripstop {
namespace {

#ifdef __x86_64__
/// Copies all but a short tail, and returns how many bytes that was.
[[gnu::target("avx2")]] std::size_t copy_lines(std::span<const std::byte> from, std::byte* to) {
  using HalfLine = char __attribute__((vector_size(32)));
  constexpr std::size_t kAheadBytes = 1024;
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
#endif

}  // namespace

void copy_shared(std::span<const std::byte> from, std::byte* to) {
  std::size_t done = 0;
#ifdef __x86_64__
  if (supported_instruction_sets().back() != InstructionSet::kPortable) done = copy_lines(from, to);
#endif
  std::ranges::copy(from.subspan(done), to + done);
}

}  // namespace ripstop
