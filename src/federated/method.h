// How a round's updates become the next model, as plain data.
#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "base/json.h"
#include "federated/spool.h"

namespace ripstop::federated {

// An experiment's state is a few files, its *parts*. A moment or control that is missing is zero.
inline const std::string kModelPart = "model";
inline const std::string kFirstMomentPart = "first_moment";
inline const std::string kSecondMomentPart = "second_moment";
inline const std::string kControlPart = "control";
inline std::string control_part_of(const std::string& node) {
  return kControlPart + "." + node;
}

/// An optimizer whose gradient is the model less the centre of the updates.
struct ServerStep {
  enum class Rule : std::uint8_t { kPlain, kMomentum, kAdam, kYogi };

  Rule rule = Rule::kPlain;
  double rate = 1;
  double decay = 0;  ///< The share of each weight that a round takes away.
  double beta1 = 0;
  double beta2 = 0;
  double epsilon = 0;
  std::uint64_t number = 0;  ///< Of this step from 1, to correct the moments' bias; or 0 not to.
};

struct Method {
  enum class Centre : std::uint8_t { kWeightedMean, kMean, kMedian };

  Centre centre = Centre::kWeightedMean;
  std::optional<ServerStep> step;
  /// For SCAFFOLD, the nodes of the whole experiment. Otherwise 0.
  std::uint64_t controlled_nodes = 0;
  /// Steps and controls are for these. Other tensors are buffers, and simply take the centre.
  std::set<std::string> parameters;

  /// Throws FormatError.
  static Method from(const json::value& description);
};

struct Update {
  std::string node;
  Blob file;
  double weight = 1;
};

struct Aggregation {
  Method method;
  Files parts;
  std::vector<Update> updates;
};

}  // namespace ripstop::federated
