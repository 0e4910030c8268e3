// Rényi differential privacy of the sampled Gaussian mechanism (Mironov, Talwar and Zhang, 2019).
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace ripstop::federated {

/// Steps that each take every sample with the probability `rate`, and add noise of `sigma` times
/// the most that one sample can change.
struct Mechanism {
  double sigma = 1;
  double rate = 1;
  std::uint64_t steps = 1;
};

/// A Rényi divergence for each of the orders 1.1, 1.2, ..., 10.9 and 12, 13, ..., 63, which are
/// Opacus's too. They are stored, so they can never change.
struct Divergences {
  static constexpr std::size_t kOrders = 151;

  std::array<double, kOrders> by_order{};

  void add(const Mechanism& mechanism);
  /// By theorem 21 of Balle et al. (AISTATS 2020).
  [[nodiscard]] double epsilon(double delta) const;
};

}  // namespace ripstop::federated
