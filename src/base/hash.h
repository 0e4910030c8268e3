#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>

namespace ripstop {

/// SplitMix64's step: a bijection in which every input bit affects every output bit. Seeds and
/// sample order are built on it, so it can never change.
constexpr std::uint64_t mix(std::uint64_t x) {
  x += 0x9e3779b97f4a7c15;
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
  x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
  return x ^ (x >> 31);
}

/// A hash at memory speed, for comparing the state of workers. It is never stored.
std::uint64_t fast_hash(std::span<const std::byte> bytes);

/// A number other than 0 that no other process will draw.
std::uint64_t random_id();

/// SHA-256 in lower-case hexadecimal.
std::string sha256(std::span<const std::byte> bytes);

}  // namespace ripstop
