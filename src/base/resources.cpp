#include "base/resources.h"

#include <malloc.h>
#include <sched.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <fstream>
#include <thread>
#include <vector>

namespace ripstop {

std::uint32_t usable_cores() {
  cpu_set_t cores;
  if (::sched_getaffinity(0, sizeof cores, &cores) < 0) return 1;
  return static_cast<std::uint32_t>(CPU_COUNT(&cores));
}

const std::string& cpu_vendor() {
  static const std::string vendor = []() -> std::string {
    std::ifstream file("/proc/cpuinfo");
    for (std::string line; std::getline(file, line);) {
      const bool is_vendor = line.starts_with("vendor_id") || line.starts_with("CPU implementer");
      const std::size_t colon = line.find(": ");
      if (is_vendor && colon != std::string::npos) return line.substr(colon + 2);
    }
    return "unknown";
  }();
  return vendor;
}

void copy_all(std::span<const Copy> copies) {
  constexpr std::size_t kPortionBytes = 2 << 20;
  constexpr std::size_t kBytesPerThread = 8 << 20;
  constexpr std::size_t kMostThreads = 8;
  std::vector<Copy> portions;
  std::size_t total = 0;
  for (const auto& [from, to] : copies) {
    for (std::size_t at = 0; at < from.size(); at += kPortionBytes) {
      portions.push_back({from.subspan(at, std::min(kPortionBytes, from.size() - at)), to + at});
    }
    total += from.size();
  }
  std::atomic<std::size_t> next = 0;
  const auto work = [&] {
    for (std::size_t i = next++; i < portions.size(); i = next++) {
      std::ranges::copy(portions[i].from, portions[i].to);
    }
  };
  const auto threads =
      std::min<std::size_t>({total / kBytesPerThread, kMostThreads, usable_cores()});
  std::vector<std::jthread> helpers;
  while (helpers.size() + 1 < threads) helpers.emplace_back(work);
  work();
}

void return_freed_memory() {
  ::malloc_trim(0);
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
