#pragma once

#include <compare>
#include <cstddef>
#include <cstdint>
#include <span>

namespace ripstop {

/// Workers count from 1, and no number is used twice in one run.
using WorkerId = std::uint32_t;

/// Names one run of an agent.
using HostId = std::uint64_t;

/// The owner of buffers that are checkpoint files. Their `serial` is the checkpoint's number.
inline constexpr WorkerId kStore = 0;

struct BufferId {
  WorkerId owner = 0;
  std::uint32_t serial = 0;

  auto operator<=>(const BufferId&) const = default;
};

/// Memory that all workers of a host can read.
///
/// Only its owner ever writes to it, and not between publishing it and the next boundary. So a
/// worker that dies in the middle of a write, or wakes after its eviction, can spoil nothing that
/// the others read. What it published stays readable after its death.
struct Buffer {
  BufferId id;
  std::span<std::byte> bytes;
};

}  // namespace ripstop
