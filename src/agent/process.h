#pragma once

#include <array>
#include <string>
#include <vector>

#include "base/fd.h"

namespace ripstop {

/// A new process's descriptors 1 to 4: its output, its errors, its socket and its lifeline.
using ChildFds = std::array<Fd, 4>;

/// Both ends of everything that ties a process to the agent.
struct Plumbing {
  Plumbing();

  /// Has the kernel kill the process group `pid` as soon as `lifeline` closes, which it does
  /// however the agent ends. That reaches frozen processes and their children too. It then closes
  /// the child's ends.
  void tie(int pid);

  Fd output;
  Fd errors;
  Fd socket;
  Fd lifeline;
  ChildFds child;
};

/// Starts `command` in a process group of its own, with no input, and with `variables`
/// ("NAME=value") added to the environment. Throws Error.
int spawn_process(const std::vector<std::string>& command,
                  const std::vector<std::string>& variables, const ChildFds& fds);

/// Makes `fds` this process's descriptors 1 to 4.
void install(ChildFds fds);

bool is_ignored(int signal);
/// For a process that holds several descriptors for each child or peer.
void raise_descriptor_limit();

}  // namespace ripstop
