// A running node. It takes tasks from the hub, lets the owner's rules decide, and runs one at a
// time. A result is kept until the hub releases it, so a lost connection costs no training.
#pragma once

#include <filesystem>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

namespace ripstop::federated {

struct NodeOptions {
  std::filesystem::path home;
  std::string name;
  std::vector<std::string> command;  ///< Starts the fork server for plans.
  bool always_ask = false;           ///< Even the user's own plans need approval.
  std::function<void(const std::string&)> say;
  std::function<void(std::string_view lines)> output;
  std::function<void()> online;
};

/// Serves until SIGINT or SIGTERM. Throws Error if the hub refuses the node.
void run_node(const NodeOptions& options);

}  // namespace ripstop::federated
