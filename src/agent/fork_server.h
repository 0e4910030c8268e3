// Starting workers by fork from a process that has already loaded what they all need.
//
// Importing PyTorch takes seconds. The fork server pays that once, so that workers and their
// replacements start in milliseconds and share those pages. It never runs the user's script. It
// forks twice, so that each worker becomes a child of the agent.
#pragma once

#include <functional>
#include <optional>

#include "agent/process.h"
#include "collective/buffer.h"
#include "net/channel.h"

namespace ripstop {

struct Forked {
  WorkerId worker = 0;
  int pid = 0;
};

/// The agent's side.
void request_fork(Channel& server, WorkerId worker, const ChildFds& fds);
std::optional<Forked> poll_forked(Channel& server);

/// The fork server's side. Returns in each new worker, with its id and its descriptors in place,
/// and in the server, with none, once the agent has gone. `fork` behaves as fork(2), or throws.
std::optional<WorkerId> serve_forks(const std::function<int()>& fork);

}  // namespace ripstop
