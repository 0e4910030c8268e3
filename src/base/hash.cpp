#include "base/hash.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <random>

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <openssl/evp.h>

#include "ripstop/errors.h"

namespace ripstop {

std::uint64_t fast_hash(std::span<const std::byte> bytes) {
  // Independent lanes hide the latency of the multiplication. Each update is a bijection of its
  // lane, so a change to any one word always changes the result. The second multiplication
  // spreads a change in the top bit, which one bit of the next word could otherwise cancel.
  using Lanes = std::array<std::uint64_t, 8>;
  Lanes lanes{};
  const auto absorb = [&lanes](const std::byte* data, std::size_t size) {
    Lanes words{};
    std::memcpy(words.data(), data, size);
    for (std::size_t i = 0; i < lanes.size(); ++i) {
      lanes[i] = std::rotl((lanes[i] ^ words[i]) * 0x9e3779b97f4a7c15, 29) * 0xbf58476d1ce4e5b9;
    }
  };
  std::size_t at = 0;
  for (; at + sizeof(Lanes) <= bytes.size(); at += sizeof(Lanes)) absorb(&bytes[at], sizeof(Lanes));
  if (at < bytes.size()) absorb(&bytes[at], bytes.size() - at);

  std::uint64_t hash = bytes.size();
  for (const std::uint64_t lane : lanes) hash = mix(hash) ^ lane;
  return mix(hash);
}

std::uint64_t random_id() {
  std::random_device device;
  // Numbers below 2^53 survive every JSON reader.
  return std::uniform_int_distribution<std::uint64_t>(1, (std::uint64_t{1} << 53) - 1)(device);
}

std::string sha256(std::span<const std::byte> bytes) {
  std::array<unsigned char, 32> digest{};
  if (EVP_Digest(bytes.data(), bytes.size(), digest.data(), nullptr, EVP_sha256(), nullptr) != 1) {
    throw Error("OpenSSL cannot compute SHA-256");
  }
  return fmt::format("{:02x}", fmt::join(digest, ""));
}

}  // namespace ripstop
