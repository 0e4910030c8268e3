#include "federated/node/mnist.h"

#include <cstddef>

namespace ripstop::federated {
namespace {

constexpr std::uint32_t kUnsignedBytes = 0x800;  // The number of axes is added.

std::uint32_t big_endian_word(std::string_view file, std::size_t index) {
  std::uint32_t word = 0;
  for (const char byte : file.substr(4 * index, 4)) {
    word = (word << 8) | static_cast<unsigned char>(byte);
  }
  return word;
}

/// The sizes along the axes, unless the file has another type, no data, or other data than that.
template <std::size_t Axes>
std::optional<std::array<std::uint32_t, Axes>> idx_shape(std::string_view file) {
  constexpr std::size_t kHeaderBytes = 4 * (1 + Axes);
  if (file.size() <= kHeaderBytes || big_endian_word(file, 0) != kUnsignedBytes + Axes) return {};
  std::array<std::uint32_t, Axes> shape{};
  std::size_t rest = file.size() - kHeaderBytes;  // Divided, since a product could overflow.
  for (std::size_t axis = 0; axis < Axes; ++axis) {
    shape[axis] = big_endian_word(file, 1 + axis);
    if (shape[axis] == 0 || rest % shape[axis] != 0) return {};
    rest /= shape[axis];
  }
  return rest == 1 ? std::optional(shape) : std::nullopt;
}

}  // namespace

std::optional<std::array<std::uint32_t, 3>> mnist_shape(std::string_view images,
                                                        std::string_view labels) {
  const auto shape = idx_shape<3>(images);
  return shape && idx_shape<1>(labels) == std::array{shape->front()} ? shape : std::nullopt;
}

}  // namespace ripstop::federated
