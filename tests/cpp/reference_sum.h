// The tree sum as its definition states it, sharing no code with the kernels.
#pragma once

#include <cmath>
#include <cstddef>
#include <optional>
#include <random>
#include <vector>

namespace ripstop {

/// Adds neighbours level by level. A missing neighbour is left out.
template <class T>
std::optional<T> reference_sum(std::vector<std::optional<T>> level) {
  while (level.size() > 1) {
    std::vector<std::optional<T>> parents((level.size() + 1) / 2);
    for (std::size_t i = 0; i < level.size(); ++i) {
      std::optional<T>& parent = parents[i / 2];
      if (level[i]) parent = parent ? *parent + *level[i] : *level[i];
    }
    level = parents;
  }
  return level.front();
}

/// Values of such different sizes that another order of addition gives other bits.
template <class T>
std::vector<T> scattered_values(std::size_t count, std::mt19937& random) {
  std::uniform_real_distribution<T> fraction(-1, 1);
  std::uniform_int_distribution exponent(-10, 10);
  std::vector<T> values(count);
  for (T& value : values) value = std::ldexp(fraction(random), exponent(random));
  return values;
}

}  // namespace ripstop
