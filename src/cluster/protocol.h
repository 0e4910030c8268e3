// All that hosts say to each other. The chair is the host that runs the coordinator, and every
// other has one link to it. A change to anything here needs a new kProtocolVersion.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <variant>
#include <vector>

#include "cluster/charter.h"
#include "coordinator/coordinator.h"

namespace ripstop {

struct Presence {
  std::string host;
  std::uint64_t pid = 0;
};

/// What every host knows of the job, and all that one needs to take over. The chair sends each
/// change to all hosts in the same order, so whichever has had the most knows all that any does.
struct Replica {
  Charter charter;
  std::uint64_t changes = 0;
  Manifest ledger;
  std::optional<Manifest> saved;  ///< The newest checkpoint. The host has its files.
  std::set<std::string> exports;  ///< It has these too.
  WorkerId last_worker = 0;

  // What the events say so far.
  double last_time = 0;
  std::uint64_t next_step = 0;
  std::uint64_t generation = 0;
  std::map<WorkerId, Presence> joined;
};

// The first message on a connection

/// Answered by a Standing.
struct Probe {};
/// Asks to take part. Answered by Admission or Release, or by hanging up.
struct Hello {
  Card card;
  HostEntry entry;
  std::string job;  ///< The id of what its folder holds, if anything.
  std::optional<std::uint64_t> seed;
  std::optional<std::uint32_t> threads;
  std::uint64_t launch = 0;
  std::uint32_t term = 0;
  double last_time = 0;
  std::optional<Manifest> saved;
};
using Opening = std::variant<Probe, Hello>;

struct Standing {
  enum class Role : std::uint8_t { kSeeking, kFollowing, kLeading };
  HostId id = 0;
  Role role = Role::kSeeking;
  std::string job;
  std::uint64_t launch = 0;
  std::uint32_t term = 0;
  std::uint64_t changes = 0;
  Roll roll;
  bool overruled = false;
  bool everywhere = false;
};
constexpr Standing::Role last_of(Standing::Role /*any*/) {
  return Standing::Role::kLeading;
}

// To the chair

/// The chair sends it too, empty, as a sign of life.
struct Pulse {
  Millis elapsed{0};
  std::uint64_t changes = 0;  ///< Of its replica.
};
struct Started {
  WorkerId worker = 0;
  int pid = 0;
};
/// With its `buffers_to_upload` attached.
struct FromWorker {
  WorkerId worker = 0;
  ToCoordinator message;
};
struct Exited {
  WorkerId worker = 0;
  Exit exit;
};
/// Answers Keep.
struct Kept {};
struct Scale {
  std::uint32_t workers = 0;
};
struct Retire {
  std::string cause;
};
/// Answered by Status.
struct Inquire {};
/// An exchange is stuck, and this host cannot reach that one.
struct Unreachable {
  HostId host = 0;
};

using ToChair = std::variant<Pulse, Started, FromWorker, Exited, Kept, Scale, Retire, StopJob,
                             Inquire, Unreachable>;

// From the chair

/// Attached are `files`, the replica's exports, and the events that the host lacks, in that order.
/// The chair's own host gets none.
struct Admission {
  Replica replica;
  std::vector<CheckpointNumber> files;
};
/// Of events.jsonl.
struct Line {
  std::string text;
};
/// As Save. What of `content` is not the host's own is attached, as for Export and Send.
struct Keep {
  Manifest manifest;
  std::vector<BufferId> content;
};
struct Status {
  std::string text;
};
/// Come back once you can reach every host.
struct Bench {
  std::string reason;
};

using ToHost = std::variant<Pulse, Admission, Charter, Line, Keep, Export, Send, Spawn, Kill, Note,
                            Sweep, Status, Bench, Release, Conclude>;

/// Brings a replica up to date with a message that all hosts get.
void follow(Replica& replica, const ToHost& message);

}  // namespace ripstop
