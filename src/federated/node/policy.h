#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <string>

#include "base/json.h"

namespace ripstop::federated {

/// What a node's owner demands of every task.
struct Policy {
  bool require_secagg = false;
  bool require_dp = false;
  std::optional<double> budget;  ///< The most ε for each data set. It implies `require_dp`.
  double delta = 1e-5;
  std::uint64_t min_samples = 1;
  std::uint64_t min_group = 3;
  bool statistics = true;       ///< Without them it implies `require_secagg`.
  std::set<std::string> peers;  ///< Fingerprints. If empty, it takes the hub's word for them.

  [[nodiscard]] json::object described() const;
  /// A missing key has its default. Throws UsageError or FormatError, also for an unknown key.
  static Policy from(const json::object& description);
};

}  // namespace ripstop::federated
