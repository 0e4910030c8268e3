// The instruction sets that kernels are compiled for. One is chosen at run time.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

namespace ripstop {

enum class InstructionSet : std::uint8_t { kPortable, kAvx2, kAvx512 };

std::string_view name_of(InstructionSet set);

/// Those that this processor runs, the fastest last.
const std::vector<InstructionSet>& supported_instruction_sets();

}  // namespace ripstop
