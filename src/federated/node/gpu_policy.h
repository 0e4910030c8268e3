#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include <fmt/format.h>

namespace ripstop::federated {

/// What a node's owner allows.
struct GpuPolicy {
  bool offered = false;
  bool forced = false;
  std::optional<std::uint32_t> number;  ///< Naming one also offers it.
};

struct DeviceChoice {
  std::string device = "cpu";
  std::vector<std::string> warnings;
};

inline DeviceChoice choose_device(const GpuPolicy& policy, bool wanted, std::uint32_t present) {
  if (!wanted && !policy.forced) return {};
  if (present == 0) return {"cpu", {"the node has no GPU, and uses its CPU"}};
  if (!policy.offered && !policy.forced && !policy.number) {
    return {"cpu", {"the node does not offer its GPU, and uses its CPU"}};
  }
  DeviceChoice choice{"cuda"};
  if (!wanted) choice.warnings.emplace_back("the node always uses its GPU");
  if (policy.number && *policy.number < present) {
    choice.device = fmt::format("cuda:{}", *policy.number);
  } else if (policy.number) {
    choice.warnings.push_back(
        fmt::format("the node has no GPU {}, and uses its default one", *policy.number));
  }
  return choice;
}

}  // namespace ripstop::federated
