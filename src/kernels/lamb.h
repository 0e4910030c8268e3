// LAMB (You et al., 2019) in two passes over float32 memory. As in elementwise.h, every instruction
// set gives the same bits.
#pragma once

#include <cstdint>
#include <span>

#include "kernels/elementwise.h"
#include "ripstop/update.h"

namespace ripstop {

struct LambRule {
  double lr = 0;
  double beta1 = 0;
  double beta2 = 0;
  double eps = 0;
  double weight_decay = 0;
  bool decoupled = true;  ///< The decay is added to Adam's direction, and not to the gradient.
  bool averaged = true;   ///< The gradient's share of the first moment is 1 - beta1, and not 1.
  bool bias_correction = true;
  bool layerwise = true;  ///< The direction is scaled to the norm of the weights.
};

/// Updates one parameter and its two moments in place, with the gradient times `scale`. `step`
/// counts from 1.
void lamb_update(const LambRule& rule, std::uint64_t step, double scale, const float* gradient,
                 Moments moments, std::span<float> weights,
                 InstructionSet set = supported_instruction_sets().back());

}  // namespace ripstop
