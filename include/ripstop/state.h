// The state that hand-overs and checkpoints carry.
#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "ripstop/tensor.h"

namespace ripstop {

/// A named piece of UTF-8 text.
struct Field {
  std::string name;
  std::string value;

  bool operator==(const Field&) const = default;
};

/// A state may have a field of this name: a JSON list of the tensors that are not expected to
/// change. Checkpoints write those only when they have. Each stage of a split model adds "@" and
/// its number to the name.
inline constexpr std::string_view kFrozenField = "frozen";

/// Workers do not compare the tensors and fields whose names begin so.
inline constexpr std::string_view kUnauditedPrefix = "unaudited.";

/// Tensors, and text for all that is not a tensor. Names are unique within each list. In a state,
/// those that begin with "data." are the core's.
struct Snapshot {
  std::vector<Tensor> tensors;
  std::vector<Field> fields;
  /// If set, the tensors are the receiver's own to change, and last as long as this does.
  std::shared_ptr<const void> memory;
};

/// Everything that a step's result depends on, besides the data. A `Job` calls these methods on
/// the caller's thread, and only at a boundary.
class State {
 public:
  virtual ~State() = default;

  /// Describes the present state. Equal states must give equal snapshots, order included. The
  /// tensors' memory must stay valid until the `Job` method that asked for it returns, or until
  /// the next `capture`.
  virtual Snapshot capture() = 0;

  /// Copies `snapshot`, which without `memory` is valid only during the call. Throws MismatchError
  /// if it belongs to another model.
  virtual void restore(const Snapshot& snapshot) = 0;

  /// Whether this tensor of the last `capture` lies in memory that the workers have written
  /// together, so that they need not compare it.
  [[nodiscard]] virtual bool is_common(const Tensor& /*tensor*/) const { return false; }
};

}  // namespace ripstop
