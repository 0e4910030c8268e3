#include "base/resources.h"

#include <malloc.h>
#include <sched.h>

#include <cstdlib>
#include <initializer_list>

namespace ripstop {

std::uint32_t usable_cores() {
  cpu_set_t cores;
  if (::sched_getaffinity(0, sizeof cores, &cores) < 0) return 1;
  return static_cast<std::uint32_t>(CPU_COUNT(&cores));
}

void keep_freed_memory() {
  for (const char* setting :
       {"MALLOC_MMAP_MAX_", "MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_", "GLIBC_TUNABLES"}) {
    if (std::getenv(setting) != nullptr) return;
  }
  constexpr int kMostKeptBytes = 1 << 30;
  ::mallopt(M_MMAP_MAX, 0);
  ::mallopt(M_TRIM_THRESHOLD, kMostKeptBytes);
}

}  // namespace ripstop
