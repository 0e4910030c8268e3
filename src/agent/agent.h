#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "coordinator/settings.h"
#include "ripstop/worker.h"

namespace ripstop {

struct AgentOptions {
  RunSettings settings;
  /// A worker's program and arguments; with `forks`, those of one process that calls `serve_forks`.
  std::vector<std::string> command;
  bool forks = false;

  Worker::EventHandler on_event;
  std::function<void(std::string_view lines, bool is_error_stream)> on_output;
};

struct AgentResult {
  Outcome outcome;
  int signal = 0;  ///< The one that asked the job to stop, if any did.
};

/// Runs a job to its end: starts, watches, replaces and kills its workers.
///
/// Meanwhile it handles SIGINT, SIGTERM, SIGHUP and SIGCHLD, and reaps all children of the calling
/// process. No worker outlives the call. Throws Error if the job cannot begin.
AgentResult run_agent(const AgentOptions& options);

}  // namespace ripstop
