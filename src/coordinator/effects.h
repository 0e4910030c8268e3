// The coordinator's decisions, which the chair or the simulator carries out in order.
#pragma once

#include <string>
#include <variant>
#include <vector>

#include "base/json.h"
#include "checkpoint/manifest.h"
#include "coordinator/messages.h"

namespace ripstop {

struct Send {
  std::vector<WorkerId> workers;
  ToWorker message;
};
/// Start a process that runs the script.
struct Spawn {
  WorkerId worker;
  HostId host;
};
/// End a worker's process: at once, or after a moment in which it may exit by itself.
struct Kill {
  WorkerId worker;
  bool at_once;
};
/// Write a checkpoint whose own file is `content`, joined if it has several parts, then call
/// `Coordinator::saved`. From now on, BufferId{kStore, n} must be readable on every host for each n
/// of `manifest.files()`.
struct Save {
  Manifest manifest;
  std::vector<BufferId> content;
  std::vector<BufferId> copies;  ///< Of the content, for their owners' hosts.
};
/// The ledger has changed without a checkpoint. Whoever takes over needs it.
struct Note {
  Manifest manifest;
};
/// The host takes no further part, and has no worker on the roster.
struct Release {
  HostId host;
  Outcome outcome;
};
/// Buffers that are unshared, or whose owner has gone, will not be named again.
struct Sweep {};
/// A line for events.jsonl.
struct Event {
  std::string name;
  json::object fields;
};
/// The last effect. Finish all writes, then send Dismiss to every worker.
struct Conclude {
  Outcome outcome;
};

using Effect = std::variant<Send, Spawn, Kill, Save, Note, Release, Sweep, Event, Conclude>;
using Effects = std::vector<Effect>;

}  // namespace ripstop
