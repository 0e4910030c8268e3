// The fused update: SGD and Adam on float32 parameters, straight from the sums of a step.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

namespace ripstop {

enum class UpdateMethod : std::uint8_t { kSgd, kAdam, kAdamW };

/// A parameter group's settings, which mean what they do in torch.optim.
struct UpdateRule {
  UpdateMethod method = UpdateMethod::kSgd;
  double lr = 0;
  double weight_decay = 0;
  double momentum = 0;  ///< For Adam, beta1.
  double beta2 = 0;
  double eps = 0;
  double dampening = 0;
  bool nesterov = false;
  bool maximize = false;

  /// How many tensors of state a parameter has: SGD's momentum buffer, or Adam's two moments.
  [[nodiscard]] std::size_t moments() const {
    if (method != UpdateMethod::kSgd) return 2;
    return momentum != 0 ? 1 : 0;
  }
};

/// Null where the rule has none. The elements are in the order of the parameter's.
using Moments = std::array<float*, 2>;

struct ParameterUpdate {
  float* weights = nullptr;  ///< Null leaves the parameter alone.
  UpdateRule rule;
  std::uint32_t optimizer = 0;  ///< Parameters of one optimizer are clipped and skipped together.
  std::uint64_t steps = 0;      ///< Its updates so far. At 0 the moments are not read.
  Moments moments{};
  /// With a split model, its position among the parameters of all stages. No two may share one.
  std::uint32_t place = 0;
};

struct UpdateOptions {
  std::optional<double> clip_norm;
  /// Divides the gradient, and skips each optimizer whose gradient is not finite.
  std::optional<double> loss_scale;
};

struct UpdateOutcome {
  std::vector<bool> applied;  ///< By parameter: it had a gradient, and was not skipped.
  bool overflowed = false;
};

}  // namespace ripstop
