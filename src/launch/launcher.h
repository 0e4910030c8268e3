#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>

#include "launch/node.h"
#include "launch/supervisor.h"

namespace ripstop::launch {

struct LaunchSettings {
  Policy policy;
  /// HOST:PORT at which this launcher supervises, and that of another which does. Given both, it
  /// joins if it cannot listen.
  std::string listen;
  std::string join;
  std::string token;
  std::optional<NodeSettings> node;  ///< None if it runs no rank itself.
};

/// For a supervisor that has its nodes started by the caller. It is called at every tick with the
/// port that they must call, and returns the slots to use. If it throws Error, the job fails.
using Fleet = std::function<Slots(std::uint16_t port)>;

/// Runs `ripstop launch` to its end, and returns its exit status.
///
/// Meanwhile it handles signals and writes to the process's own output. With a node, it reaps all
/// children of the process, and none outlives the call. Throws Error if the job cannot begin.
int run_launcher(const LaunchSettings& settings, const Fleet& fleet = {});

}  // namespace ripstop::launch
