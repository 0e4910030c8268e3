// Shamir's secret sharing over the integers modulo 2^61 - 1, seven bytes of a secret at a time.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "federated/secure/primitives.h"

namespace ripstop::federated {

struct Share {
  static constexpr std::size_t kBytes = 40;

  std::array<std::uint64_t, kBytes / 8> values{};

  [[nodiscard]] std::string bytes() const;
  /// Throws FormatError.
  static Share from(std::string_view bytes);
};

/// A share for each holder. Any `threshold` of them give the secret, and fewer tell nothing of it.
std::vector<Share> split(const Secret& secret, std::size_t holders, std::size_t threshold);

/// Recovers secrets from the shares of the same holders.
class Recovery {
 public:
  /// `holders` count from 0, and differ.
  explicit Recovery(std::span<const std::size_t> holders);

  /// `shares` are in that order. Throws FormatError for most, not all, that do not fit together.
  [[nodiscard]] Secret operator()(std::span<const Share> shares) const;

 private:
  std::vector<std::uint64_t> weights_;
};

}  // namespace ripstop::federated
