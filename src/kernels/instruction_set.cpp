#include "kernels/instruction_set.h"

namespace ripstop {
namespace {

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

}  // namespace ripstop
