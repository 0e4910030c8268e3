#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "ripstop/tensor.h"

namespace ripstop {

/// Named tensors that grow along their first dimension.
class Gathered {
 public:
  /// Throws UsageError unless `tensors` have the names, types and row shapes of earlier ones.
  void append(std::span<const Tensor> tensors);

  /// Valid until the next `append`.
  [[nodiscard]] const std::vector<Tensor>& tensors() const { return tensors_; }

 private:
  std::vector<Tensor> tensors_;
  std::vector<std::vector<std::byte>> storage_;
};

}  // namespace ripstop
