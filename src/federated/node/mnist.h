// MNIST's IDX files: one of images, and one of their labels.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string_view>

namespace ripstop::federated {

/// The number of images, their height and their width, if both files are whole and belong together.
/// The pixels and the labels, a byte each, are the ends of their files.
std::optional<std::array<std::uint32_t, 3>> mnist_shape(std::string_view images,
                                                        std::string_view labels);

}  // namespace ripstop::federated
