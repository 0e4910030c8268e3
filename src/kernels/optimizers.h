// SGD and Adam in one pass over float32 memory. As in elementwise.h, every instruction set and
// every slicing gives the same bits.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/elementwise.h"
#include "ripstop/update.h"

namespace ripstop {

Moments moments_from(Moments moments, std::size_t element);

/// A block of a gradient, which is left + right.
struct Addends {
  const float* left = nullptr;
  const float* right = nullptr;  ///< May be null.
};

/// The sum of the squares of a block, which is finite if all of its elements are.
double sum_of_squares(Addends gradient, std::size_t count,
                      InstructionSet set = supported_instruction_sets().back());

/// One update of one parameter. A weight becomes weight * decay - delta.
class Stepper {
 public:
  /// The gradient is multiplied by `scale`. `steps` is the number of earlier updates.
  Stepper(const UpdateRule& rule, std::uint64_t steps, double scale,
          InstructionSet set = supported_instruction_sets().back());

  /// Updates a block of weights, and writes its new moments and its delta. `after` may be `before`.
  void advance(Addends gradient, Moments before, Moments after, float* delta, float* weights,
               std::size_t count) const;

  /// Gives another copy of the weights what `advance` gave the first.
  void apply(const float* delta, float* weights, std::size_t count) const;

  /// Updates any number of weights and their moments in place.
  void advance_in_place(const float* gradient, Moments moments, float* weights,
                        std::size_t count) const;

  struct Factors {
    float scale;
    float penalty;  ///< The weight decay that is added to the gradient.
    float decay;
    float rate;
    float momentum;
    float gain;  ///< The gradient's share of the first moment.
    float beta2;
    float gain2;
    float correction;  ///< Of the root of the second moment.
    float eps;
  };
  struct Block;

 private:
  Factors factors_;
  bool first_;
  void (*advance_)(const Factors*, const Block*);
  void (*apply_)(const float*, float*, float, std::size_t);
};

}  // namespace ripstop
