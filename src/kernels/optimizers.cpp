#include "kernels/optimizers.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "kernels/vectorise.h"

namespace ripstop {

struct Stepper::Block {
  Addends gradient;
  std::array<const float*, 2> before;
  Moments after;
  float* delta;
  float* weights;
  std::size_t count;
};

namespace {

using Floats = std::array<float, kBlockElements>;

alignas(64) constexpr Floats kZeros{};

/// Adding these changes no bit, whereas 0.0 would change the sign of -0.0.
alignas(64) constexpr Floats kNegativeZeros = [] {
  Floats zeros{};
  zeros.fill(-0.0F);
  return zeros;
}();

Addends completed(Addends gradient) {
  return {gradient.left, gradient.right != nullptr ? gradient.right : kNegativeZeros.data()};
}

double add_squares(const float* left, const float* right, std::size_t count) {
  // A fixed number of lanes, so that the order of additions is not the compiler's choice.
  std::array<double, kLanes> lanes{};
  for (std::size_t done = 0; done < count; done += kLanes) {
    const auto add = [&lanes, a = left + done, b = right + done](std::size_t lane) {
      const double value = a[lane] + b[lane];
      lanes[lane] += value * value;
    };
    for_each_element(std::min(kLanes, count - done), add, left + done, right + done);
  }
  return std::accumulate(lanes.begin(), lanes.end(), 0.0);
}

enum class Formula : std::uint8_t { kPlain, kMomentum, kNesterov, kAdam };

template <Formula kFormula, bool kPenalised>
void advance_block(const Stepper::Factors* factors, const Stepper::Block* block) {
  const Stepper::Factors f = *factors;
  const Stepper::Block b = *block;
  const auto body = [f, b](std::size_t i) {
    const float weight = b.weights[i];
    float gradient = (b.gradient.left[i] + b.gradient.right[i]) * f.scale;
    if constexpr (kPenalised) gradient += f.penalty * weight;
    float direction = gradient;
    if constexpr (kFormula != Formula::kPlain) {
      direction = b.after[0][i] = (f.momentum * b.before[0][i]) + (f.gain * gradient);
    }
    if constexpr (kFormula == Formula::kNesterov) direction = gradient + (f.momentum * direction);
    if constexpr (kFormula == Formula::kAdam) {
      const float square = (f.beta2 * b.before[1][i]) + (f.gain2 * gradient * gradient);
      b.after[1][i] = square;
      direction /= (std::sqrt(square) * f.correction) + f.eps;
    }
    const float delta = f.rate * direction;
    b.delta[i] = delta;
    b.weights[i] = (weight * f.decay) - delta;
  };
  const auto run = [&](const auto*... moments) {
    for_each_element(b.count, body, b.gradient.left, b.gradient.right, b.delta, b.weights,
                     moments...);
  };
  if constexpr (kFormula == Formula::kAdam) {
    run(b.before[0], b.before[1], b.after[0], b.after[1]);
  } else if constexpr (kFormula == Formula::kPlain) {
    run();
  } else {
    run(b.before[0], b.after[0]);
  }
}

void apply_block(const float* delta, float* weights, float decay, std::size_t count) {
  for_each_element(
      count, [=](std::size_t i) { weights[i] = (weights[i] * decay) - delta[i]; }, delta, weights);
}

template <Formula kFormula>
auto loop_for(bool penalised, InstructionSet set) {
  return penalised ? compiled_for<&advance_block<kFormula, true>>(set)
                   : compiled_for<&advance_block<kFormula, false>>(set);
}

auto loop_for(const UpdateRule& rule, InstructionSet set) {
  const bool penalised = rule.method != UpdateMethod::kAdamW && rule.weight_decay != 0;
  if (rule.method != UpdateMethod::kSgd) return loop_for<Formula::kAdam>(penalised, set);
  if (rule.momentum == 0) return loop_for<Formula::kPlain>(penalised, set);
  return rule.nesterov ? loop_for<Formula::kNesterov>(penalised, set)
                       : loop_for<Formula::kMomentum>(penalised, set);
}

Stepper::Factors factors_for(const UpdateRule& rule, std::uint64_t steps, double scale) {
  const auto narrow = [](double value) { return static_cast<float>(value); };
  Stepper::Factors factors{
      .scale = narrow(rule.maximize ? -scale : scale),
      .penalty = narrow(rule.weight_decay),
      .decay = rule.method == UpdateMethod::kAdamW ? narrow(1 - (rule.lr * rule.weight_decay)) : 1,
      .rate = narrow(rule.lr),
      .momentum = narrow(rule.momentum),
      .gain = steps == 0 ? 1 : narrow(1 - rule.dampening)};
  if (rule.method == UpdateMethod::kSgd) return factors;
  const auto step = static_cast<double>(steps + 1);
  factors.rate = narrow(rule.lr / (1 - std::pow(rule.momentum, step)));
  factors.gain = narrow(1 - rule.momentum);
  factors.beta2 = narrow(rule.beta2);
  factors.gain2 = narrow(1 - rule.beta2);
  factors.correction = narrow(1 / std::sqrt(1 - std::pow(rule.beta2, step)));
  factors.eps = narrow(rule.eps);
  return factors;
}

}  // namespace

double sum_of_squares(Addends gradient, std::size_t count, InstructionSet set) {
  const auto [left, right] = completed(gradient);
  return compiled_for<&add_squares>(set)(left, right, count);
}

Stepper::Stepper(const UpdateRule& rule, std::uint64_t steps, double scale, InstructionSet set)
    : factors_(factors_for(rule, steps, scale)),
      first_(steps == 0),
      advance_(loop_for(rule, set)),
      apply_(compiled_for<&apply_block>(set)) {}

void Stepper::advance(Addends gradient, Moments before, Moments after, float* delta, float* weights,
                      std::size_t count) const {
  Block block{completed(gradient), {before[0], before[1]}, after, delta, weights, count};
  if (first_) block.before.fill(kZeros.data());
  advance_(&factors_, &block);
}

void Stepper::apply(const float* delta, float* weights, std::size_t count) const {
  apply_(delta, weights, factors_.decay, count);
}

void Stepper::advance_in_place(const float* gradient, Moments moments, float* weights,
                               std::size_t count) const {
  alignas(64) Floats delta;
  for (std::size_t done = 0; done < count; done += kBlockElements) {
    const Moments here = moments_from(moments, done);
    advance({gradient + done}, here, here, delta.data(), weights + done,
            std::min(kBlockElements, count - done));
  }
}

Moments moments_from(Moments moments, std::size_t element) {
  for (float*& moment : moments) {
    if (moment != nullptr) moment += element;
  }
  return moments;
}

}  // namespace ripstop
