#pragma once

#include <cstddef>
#include <span>

namespace ripstop {

/// Copies between ranges that do not overlap, where one is in another core's cache. It fetches
/// ahead, which makes it faster than memcpy at that.
void copy_shared(std::span<const std::byte> from, std::byte* to);

/// Copies to memory, past the caches where the processor can.
void copy_streaming(std::span<const std::byte> from, std::byte* to);

}  // namespace ripstop
