#pragma once

#include <string>
#include <vector>

namespace ripstop {

/// A mean and the weight behind it. Metrics of one name combine into their weighted mean, in the
/// order of the engines; one of weight 0 is left out, and none at all give NaN.
struct Metric {
  std::string name;
  double value = 0;
  double weight = 1;
};

using Metrics = std::vector<Metric>;

}  // namespace ripstop
