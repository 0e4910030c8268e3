#include "kernels/lamb.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "kernels/optimizers.h"
#include "kernels/vectorise.h"

namespace ripstop {
namespace {

struct Factors {
  float scale;
  float penalty;  ///< The weight decay that is added to the gradient.
  float decay;    ///< That which is added to the direction.
  float beta1, gain1, correction1;
  float beta2, gain2, correction2;
  float eps;

  [[nodiscard]] float direction(float first, float second, float weight) const {
    return (first * correction1 / (std::sqrt(second * correction2) + eps)) + (decay * weight);
  }
};

Factors factors_for(const LambRule& rule, std::uint64_t step, double scale) {
  const auto narrow = [](double value) { return static_cast<float>(value); };
  const auto correction = [&](double beta) {
    return narrow(rule.bias_correction ? 1 / (1 - std::pow(beta, static_cast<double>(step))) : 1);
  };
  return {.scale = narrow(scale),
          .penalty = narrow(rule.decoupled ? 0 : rule.weight_decay),
          .decay = narrow(rule.decoupled ? rule.weight_decay : 0),
          .beta1 = narrow(rule.beta1),
          .gain1 = narrow(rule.averaged ? 1 - rule.beta1 : 1),
          .correction1 = correction(rule.beta1),
          .beta2 = narrow(rule.beta2),
          .gain2 = narrow(1 - rule.beta2),
          .correction2 = correction(rule.beta2),
          .eps = narrow(rule.eps)};
}

void advance_moments(Factors f, const float* gradient, float* first, float* second,
                     const float* weights, float* directions, std::size_t count) {
  const auto body = [=](std::size_t i) {
    const float slope = (gradient[i] * f.scale) + (f.penalty * weights[i]);
    first[i] = (f.beta1 * first[i]) + (f.gain1 * slope);
    second[i] = (f.beta2 * second[i]) + (f.gain2 * slope * slope);
    directions[i] = f.direction(first[i], second[i], weights[i]);
  };
  for_each_element(count, body, gradient, first, second, weights);
}

/// Computes the directions again, which spares both a buffer and the caller's gradient.
void advance_weights(Factors f, float rate, const float* first, const float* second, float* weights,
                     std::size_t count) {
  const auto body = [=](std::size_t i) {
    weights[i] -= rate * f.direction(first[i], second[i], weights[i]);
  };
  for_each_element(count, body, first, second, weights);
}

}  // namespace

void lamb_update(const LambRule& rule, std::uint64_t step, double scale, const float* gradient,
                 Moments moments, std::span<float> weights, InstructionSet set) {
  const Factors factors = factors_for(rule, step, scale);
  alignas(64) std::array<float, kBlockElements> directions;
  double weight_squares = 0;
  double direction_squares = 0;
  for (std::size_t done = 0; done < weights.size(); done += kBlockElements) {
    const std::size_t count = std::min(kBlockElements, weights.size() - done);
    compiled_for<&advance_moments>(set)(factors, gradient + done, moments[0] + done,
                                        moments[1] + done, &weights[done], directions.data(),
                                        count);
    if (!rule.layerwise) continue;
    weight_squares += sum_of_squares({&weights[done]}, count, set);
    direction_squares += sum_of_squares({directions.data()}, count, set);
  }
  const bool adapts = weight_squares > 0 && direction_squares > 0;
  const double rate = rule.lr * (adapts ? std::sqrt(weight_squares / direction_squares) : 1);
  compiled_for<&advance_weights>(set)(factors, static_cast<float>(rate), moments[0], moments[1],
                                      weights.data(), weights.size());
}

}  // namespace ripstop
