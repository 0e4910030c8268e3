// The cryptography of secure aggregation, all of it OpenSSL's: X25519, HKDF-SHA256, AES-256-GCM and
// AES-256-CTR. Keys and texts are raw bytes.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace ripstop::federated {

/// A private key, a seed, or a key that is derived from them. It is wiped when it goes.
struct Secret {
  std::array<unsigned char, 32> bytes{};

  Secret() = default;
  Secret(const Secret&) = default;
  Secret& operator=(const Secret&) = default;
  ~Secret();

  static Secret draw();
};

std::string public_key_of(const Secret& private_key);

/// The key that both sides get for this `purpose`. Throws FormatError for a bad public key.
Secret agree(const Secret& private_key, std::string_view public_key, std::string_view purpose);

/// `key` must seal no other text.
std::string seal(const Secret& key, std::string_view text);
/// Throws FormatError unless it was sealed with this key.
std::string unseal(const Secret& key, std::string_view sealed);

/// An endless stream of uniform words, to be added or subtracted modulo 2^64.
struct Mask {
  Secret key;
  bool subtracted = false;
};
using Masks = std::vector<Mask>;

/// Applies each stream, from its word number `first`, to `words`.
void apply_masks(const Masks& masks, std::uint64_t first, std::span<std::uint64_t> words);

}  // namespace ripstop::federated
