#include "federated/secure/shamir.h"

#include <algorithm>
#include <cstring>

#include <openssl/crypto.h>

#include "net/identity.h"
#include "ripstop/errors.h"

namespace ripstop::federated {
namespace {

constexpr std::uint64_t kPrime = (std::uint64_t{1} << 61) - 1;
constexpr std::size_t kLimbBytes = 7;
constexpr std::size_t kLimbs = Share::kBytes / 8;

std::size_t bytes_in_limb(std::size_t limb) {
  return std::min(kLimbBytes, sizeof(Secret) - (limb * kLimbBytes));
}

/// Of a number below twice the prime, without a branch on it.
std::uint64_t reduced(std::uint64_t x) {
  return (x + ((x + 1) >> 61)) & kPrime;
}

std::uint64_t times(std::uint64_t a, std::uint64_t b) {
  const auto product = static_cast<__uint128_t>(a) * b;
  return reduced(static_cast<std::uint64_t>(product & kPrime) +
                 static_cast<std::uint64_t>(product >> 61));
}

/// By Fermat's little theorem.
std::uint64_t inverse(std::uint64_t x) {
  std::uint64_t result = 1;
  for (std::uint64_t exponent = kPrime - 2; exponent > 0; exponent /= 2, x = times(x, x)) {
    if (exponent % 2 == 1) result = times(result, x);
  }
  return result;
}

void draw_elements(std::span<std::uint64_t> elements) {
  do {
    draw_secretly(std::as_writable_bytes(elements));
    for (std::uint64_t& element : elements) element &= kPrime;
  } while (std::ranges::count(elements, kPrime) > 0);
}

}  // namespace

std::string Share::bytes() const {
  return {reinterpret_cast<const char*>(values.data()), kBytes};
}

Share Share::from(std::string_view bytes) {
  Share share;
  if (bytes.size() != kBytes) throw FormatError("a share has the wrong length");
  std::memcpy(share.values.data(), bytes.data(), kBytes);
  if (std::ranges::max(share.values) >= kPrime) throw FormatError("a share is out of range");
  return share;
}

std::vector<Share> split(const Secret& secret, std::size_t holders, std::size_t threshold) {
  std::vector<Share> shares(holders);
  std::vector<std::uint64_t> coefficients(threshold);  // The highest first.
  for (std::size_t limb = 0; limb < kLimbs; ++limb) {
    draw_elements(coefficients);
    coefficients.back() = 0;
    std::memcpy(&coefficients.back(), &secret.bytes.at(limb * kLimbBytes), bytes_in_limb(limb));
    for (std::size_t holder = 0; holder < holders; ++holder) {
      std::uint64_t& value = shares[holder].values.at(limb);
      for (const std::uint64_t next : coefficients)
        value = reduced(times(value, holder + 1) + next);
    }
  }
  OPENSSL_cleanse(coefficients.data(), std::span(coefficients).size_bytes());
  return shares;
}

/// Lagrange's weights for the value at 0.
Recovery::Recovery(std::span<const std::size_t> holders) {
  for (const std::size_t own : holders) {
    std::uint64_t above = 1;
    std::uint64_t below = 1;
    for (const std::size_t other : holders) {
      if (other == own) continue;
      above = times(above, other + 1);
      below = times(below, reduced(kPrime + other - own));
    }
    weights_.push_back(times(above, inverse(below)));
  }
}

Secret Recovery::operator()(std::span<const Share> shares) const {
  Secret secret;
  for (std::size_t limb = 0; limb < kLimbs; ++limb) {
    std::uint64_t value = 0;
    for (std::size_t i = 0; i < weights_.size(); ++i) {
      value = reduced(value + times(weights_[i], shares[i].values.at(limb)));
    }
    if (value >> (8 * bytes_in_limb(limb)) != 0) throw FormatError("they do not fit together");
    std::memcpy(&secret.bytes.at(limb * kLimbBytes), &value, bytes_in_limb(limb));
  }
  return secret;
}

}  // namespace ripstop::federated
