// The two 16-bit floating-point types. Conversions round to nearest even, and are written as
// selections rather than branches so that loops over them vectorise.
#pragma once

#include <bit>
#include <cstdint>

namespace ripstop {

struct BFloat16 {
  using Storage = std::uint16_t;
  using Sum = float;

  static float widen(Storage value) { return std::bit_cast<float>(std::uint32_t{value} << 16); }

  static Storage narrow(float value) {
    const auto bits = std::bit_cast<std::uint32_t>(value);
    const std::uint32_t rounded = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
    return static_cast<Storage>((bits & 0x7fffffff) > 0x7f800000 ? 0x7fc0 : rounded);
  }
};

struct Float16 {
  using Storage = std::uint16_t;
  using Sum = float;

  static constexpr std::uint32_t kBiasGap = (127 - 15) << 23;

  /// With `?:`, GCC moves the floating-point work into a branch and then cannot vectorise it.
  static std::uint32_t blend(bool condition, std::uint32_t if_true, std::uint32_t if_false) {
    const std::uint32_t mask = 0U - static_cast<std::uint32_t>(condition);
    return (if_true & mask) | (if_false & ~mask);
  }

  static float widen(Storage value) {
    const std::uint32_t magnitude = value & 0x7fffU;
    const auto subnormal =
        std::bit_cast<std::uint32_t>(static_cast<float>(static_cast<int>(magnitude)) * 0x1p-24F);
    std::uint32_t bits = (magnitude << 13) + kBiasGap;
    bits = blend(magnitude < 0x0400, subnormal, bits);
    bits = blend(magnitude >= 0x7c00, (magnitude << 13) | 0x7f800000, bits);
    return std::bit_cast<float>(bits | ((value & 0x8000U) << 16));
  }

  static Storage narrow(float value) {
    const auto bits = std::bit_cast<std::uint32_t>(value);
    const std::uint32_t magnitude = bits & 0x7fffffff;
    // Floats near 0.5 lie 2^-24 apart, as subnormal halves do, so the addition rounds for us.
    const std::uint32_t subnormal =
        std::bit_cast<std::uint32_t>(std::bit_cast<float>(magnitude) + 0.5F) -
        std::bit_cast<std::uint32_t>(0.5F);
    std::uint32_t half = (magnitude - kBiasGap + 0xfff + ((magnitude >> 13) & 1)) >> 13;
    half = blend(magnitude < std::bit_cast<std::uint32_t>(0x1p-14F), subnormal, half);
    half = blend(magnitude >= std::bit_cast<std::uint32_t>(65520.0F), 0x7c00, half);
    half = blend(magnitude > 0x7f800000, 0x7e00, half);
    return static_cast<Storage>(half | ((bits >> 16) & 0x8000));
  }
};

}  // namespace ripstop
