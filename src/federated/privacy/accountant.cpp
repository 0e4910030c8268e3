#include "federated/privacy/accountant.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numbers>

namespace ripstop::federated {
namespace {

/// Below it the integral would take long, and sampling gains next to nothing.
constexpr double kLeastIntegratedSigma = 0.01;

double order_at(std::size_t index) {
  const auto number = static_cast<double>(index);
  return index < 99 ? 1 + ((number + 1) / 10) : number - 87;
}

double log_of_sum(double log_a, double log_b) {
  return std::max(log_a, log_b) + std::log1p(std::exp(-std::abs(log_a - log_b)));
}

/// The logarithm of E[(1 - rate + rate exp((2z - 1) / 2σ²))^order] for z from N(0, σ²). The
/// integrand is smooth and has its mass between 0 and `order`, so the trapezoid rule is as exact as
/// the arithmetic.
double log_moment(double sigma, double rate, double order) {
  constexpr double kTail = 12;       // In standard deviations,
  constexpr double kWidth = 1. / 8;  // as is this.
  const auto points = static_cast<int>(((order / sigma) + (2 * kTail)) / kWidth);
  double sum = -std::numeric_limits<double>::infinity();
  for (int point = 0; point <= points; ++point) {
    const double x = (point * kWidth) - kTail;
    const double with_sample = std::log(rate) + (x / sigma) - (0.5 / (sigma * sigma));
    sum = log_of_sum(sum, (order * log_of_sum(std::log1p(-rate), with_sample)) - (x * x / 2));
  }
  return sum + std::log(kWidth / std::sqrt(2 * std::numbers::pi));
}

}  // namespace

void Divergences::add(const Mechanism& mechanism) {
  const auto [sigma, rate, steps] = mechanism;
  for (std::size_t i = 0; i < kOrders; ++i) {
    const double order = order_at(i);
    const double each = rate >= 1 || sigma < kLeastIntegratedSigma
                            ? order / (2 * sigma * sigma)
                            : std::max(log_moment(sigma, rate, order) / (order - 1), 1e-15);
    by_order.at(i) += static_cast<double>(steps) * each;
  }
}

double Divergences::epsilon(double delta) const {
  if (std::ranges::max(by_order) == 0) return 0;
  double least = std::numeric_limits<double>::infinity();
  for (std::size_t i = 0; i < kOrders; ++i) {
    const double order = order_at(i);
    least = std::min(
        least, by_order.at(i) + std::log1p(-1 / order) - (std::log(delta * order) / (order - 1)));
  }
  return std::max(least, 0.0);
}

}  // namespace ripstop::federated
