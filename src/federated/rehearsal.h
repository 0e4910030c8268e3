// A round of virtual nodes: the hub's own state machine and the nodes' clearance, with no network.
#pragma once

#include <filesystem>
#include <functional>

#include "federated/message.h"

namespace ripstop::federated {

/// Takes an order for each node, such as a plan's process gets, and returns each node's reply.
using VirtualWork = std::function<json::object(const json::object& orders)>;

/// Returns the outcome of a researcher's `round` message, which needs no ticket. The privacy that
/// the nodes spend is kept in `folder`. Throws Error, and what `work` throws.
Message rehearse(json::object round, const Files& parts, const Spool& spool,
                 const std::filesystem::path& folder, const VirtualWork& work);

}  // namespace ripstop::federated
