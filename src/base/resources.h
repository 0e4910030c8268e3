// This process's share of the machine.
#pragma once

#include <cstdint>

namespace ripstop {

std::uint32_t usable_cores();

/// By default glibc gives large blocks back to the kernel, so each step's gradients and activations
/// would be faulted in anew. This has it keep them, unless the environment tunes the allocator.
/// It is for a process that does nothing but train.
void keep_freed_memory();

}  // namespace ripstop
