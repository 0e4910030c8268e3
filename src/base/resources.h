// This process's share of the machine.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>

namespace ripstop {

std::uint32_t usable_cores();
/// As /proc/cpuinfo names it.
const std::string& cpu_vendor();

struct Copy {
  std::span<const std::byte> from;
  std::byte* to;
};

/// Uses several threads if there is much to copy, since one cannot keep the memory busy.
void copy_all(std::span<const Copy> copies);

/// By default glibc gives large blocks back to the kernel, so each step's gradients and activations
/// would be faulted in anew. This has it keep them, unless the environment tunes the allocator.
/// It is for a process that does nothing but train.
void keep_freed_memory();
/// Gives the system what has been freed so far.
void return_freed_memory();

}  // namespace ripstop
