#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <random>
#include <vector>

#include <gtest/gtest.h>

#include "kernels/elementwise.h"
#include "kernels/half.h"
#include "ripstop/errors.h"

namespace ripstop {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

/// Checks all 65,536 values against IEEE 754's definition, and the rounding between each two.
template <class Half, int kFractionBits>
void check_every_value() {
  constexpr int kTopExponent = 0x7fff >> kFractionBits;
  constexpr int kBias = kTopExponent / 2;
  const auto magnitude_of = [](int bits) {
    const int exponent = (bits & 0x7fff) >> kFractionBits;
    const int fraction = bits & ((1 << kFractionBits) - 1);
    return std::ldexp(fraction + (exponent == 0 ? 0 : 1 << kFractionBits),
                      std::max(exponent, 1) - kBias - kFractionBits);
  };
  for (int bits = 0; bits <= 0xffff; ++bits) {
    const float sign = bits >= 0x8000 ? -1 : 1;
    const float value = Half::widen(static_cast<std::uint16_t>(bits));
    if ((bits & 0x7fff) > kTopExponent << kFractionBits) {
      ASSERT_TRUE(std::isnan(value)) << bits;
      ASSERT_TRUE(std::isnan(Half::widen(Half::narrow(value)))) << bits;
      continue;
    }
    ASSERT_EQ(Half::narrow(value), bits);
    if ((bits & 0x7fff) == kTopExponent << kFractionBits) {
      ASSERT_EQ(value, sign * kInfinity);
      continue;
    }
    ASSERT_EQ(value, sign * magnitude_of(bits)) << bits;
    const auto tie = static_cast<float>(sign * (magnitude_of(bits) + magnitude_of(bits + 1)) / 2);
    ASSERT_EQ(Half::narrow(std::nextafter(tie, 0.0F)), bits);
    ASSERT_EQ(Half::narrow(tie), bits + (bits & 1));
    ASSERT_EQ(Half::narrow(std::nextafter(tie, sign * kInfinity)), bits + 1);
  }
}

TEST(Half, EveryFloat16WidensExactlyAndRoundsToNearestEven) {
  check_every_value<Float16, 10>();
}

TEST(Half, EveryBFloat16WidensExactlyAndRoundsToNearestEven) {
  check_every_value<BFloat16, 7>();
}

TEST(Half, NoNanRoundsToANumber) {
  for (const std::uint32_t bits : {0x7f800001U, 0x7fffffffU, 0xffffffffU}) {
    EXPECT_TRUE(std::isnan(Float16::widen(Float16::narrow(std::bit_cast<float>(bits)))));
    EXPECT_TRUE(std::isnan(BFloat16::widen(BFloat16::narrow(std::bit_cast<float>(bits)))));
  }
}

using Bytes = std::vector<std::uint8_t>;
constexpr std::size_t kCount = 65536;

/// Every bit pattern of a 16-bit type, or random ones of a wider type.
Bytes bit_patterns(std::size_t element_size) {
  std::mt19937 random(1);
  Bytes bytes(kCount * element_size);
  for (std::size_t i = 0; i < bytes.size(); ++i) {
    bytes[i] = static_cast<std::uint8_t>(element_size == 2 ? (i / 2) >> (i % 2 * 8) : random());
  }
  return bytes;
}

/// The output of every kernel, computed `slice` elements at a time.
std::vector<Bytes> run_in_slices(const Kernels& kernels, const Bytes& gradient, std::size_t slice) {
  Bytes left(kCount * kernels.sum_size);
  Bytes right(left.size());
  Bytes mean_of_one(gradient.size());
  Bytes mean_of_two(gradient.size());
  for (std::size_t begin = 0; begin < kCount; begin += slice) {
    const std::size_t count = std::min(slice, kCount - begin);
    const std::size_t at = begin * kernels.gradient_size;
    void* a = &left[begin * kernels.sum_size];
    void* b = &right[begin * kernels.sum_size];
    kernels.weigh(a, &gradient[at], 0.3, count);
    kernels.weigh(b, &gradient[at], 7, count);
    kernels.average(&mean_of_two[at], a, b, 11, count);
    kernels.add(a, a, b, count);
    kernels.average(&mean_of_one[at], a, nullptr, 3, count);
  }
  return {left, right, mean_of_one, mean_of_two};
}

TEST(Kernels, EveryInstructionSetAndSlicingGivesTheSameBits) {
  for (const DType dtype : {DType::kFloat16, DType::kBFloat16, DType::kFloat32, DType::kFloat64}) {
    const Bytes gradient = bit_patterns(size_of(dtype));
    const auto scalar = run_in_slices(kernels_for(dtype, InstructionSet::kPortable), gradient, 1);
    for (const InstructionSet set : supported_instruction_sets()) {
      for (const std::size_t slice : {1, 7, 33, 1001, 65536}) {
        EXPECT_TRUE(run_in_slices(kernels_for(dtype, set), gradient, slice) == scalar)
            << name_of(dtype) << ", " << name_of(set) << ", slices of " << slice;
      }
    }
  }
}

TEST(Kernels, HalvesAreWeighedAndSummedBeyondTheirOwnRange) {
  const Kernels kernels = kernels_for(DType::kFloat16);
  const std::uint16_t largest = Float16::narrow(65504);
  float sum = 0;
  std::uint16_t mean = 0;
  kernels.weigh(&sum, &largest, 1000, 1);
  kernels.average(&mean, &sum, &sum, 2000, 1);
  EXPECT_EQ(mean, largest);
}

TEST(Kernels, IntegerGradientsAreRefused) {
  EXPECT_THROW(kernels_for(DType::kInt32), UsageError);
}

}  // namespace
}  // namespace ripstop
