// How the scale of an fp16 loss follows the overflows of its gradient.
#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>

namespace ripstop {

struct LossScaleRule {
  double factor = 2;
  double window = 2000;  ///< After this many steps without an overflow, the scale rises.
  double least = 0;
  double most = 0;

  /// The scale after a step, and the steps since it last changed.
  [[nodiscard]] std::pair<double, std::int64_t> next(double scale, std::int64_t clean_steps,
                                                     bool overflowed) const {
    if (overflowed) return {std::max(scale / factor, least), 0};
    if (static_cast<double>(clean_steps + 1) < window) return {scale, clean_steps + 1};
    return {std::min(scale * factor, most), 0};
  }
};

}  // namespace ripstop
