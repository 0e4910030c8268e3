#include "federated/node/policy.h"

#include <fmt/format.h>

#include "base/text.h"
#include "federated/secure/group.h"
#include "ripstop/errors.h"

namespace ripstop::federated {

json::object Policy::described() const {
  return {{"require_secagg", require_secagg},
          {"require_dp", require_dp},
          {"budget", budget ? json::value(*budget) : json::value()},
          {"delta", delta},
          {"min_samples", min_samples},
          {"min_group", min_group},
          {"statistics", statistics},
          {"peers", json::array(peers.begin(), peers.end())}};
}

Policy Policy::from(const json::object& description) {
  json::object all = Policy().described();
  for (const auto& item : description) {
    if (!all.contains(item.key()))
      throw FormatError(fmt::format("no rule is called {}", item.key()));
    all[item.key()] = item.value();
  }
  Policy policy{.require_secagg = bool_of(all["require_secagg"]),
                .require_dp = bool_of(all["require_dp"]),
                .delta = number_of(all["delta"]),
                .min_samples = count_of(all["min_samples"]),
                .min_group = count_of(all["min_group"]),
                .statistics = bool_of(all["statistics"])};
  if (!all["budget"].is_null()) policy.budget = number_of(all["budget"]);
  if (policy.budget && !(*policy.budget >= 0 && *policy.budget <= 1e9)) {
    throw UsageError(fmt::format("the budget must be from 0 to 1e9, but is {}.", *policy.budget));
  }
  if (!(policy.delta >= 1e-30 && policy.delta <= 0.1)) {
    throw UsageError(fmt::format("delta must be from 1e-30 to 0.1, but is {}.", policy.delta));
  }
  if (policy.min_group < 2 || policy.min_group > kMostSecureNodes) {
    throw UsageError(fmt::format("the least group must be from 2 to {}, but is {}.",
                                 kMostSecureNodes, policy.min_group));
  }
  for (const json::value& peer : array_of(all["peers"])) {
    const std::string key = lower_case(trimmed(string_of(peer)));
    if (key.size() != 64 || key.find_first_not_of("0123456789abcdef") != std::string::npos) {
      throw UsageError(fmt::format(
          "\"{}\" is no key. Give all 64 digits that `ripstop node policy` shows at that peer.",
          key));
    }
    policy.peers.insert(key);
  }
  return policy;
}

}  // namespace ripstop::federated
