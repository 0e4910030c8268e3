// All that workers and the coordinator say to each other. docs/architecture.md tells the order.
//
// Links keep order, and the coordinator forgets a worker for good when it leaves the roster. So no
// message needs to name its step. Only an exchange, a route and a recall can be overtaken by
// another, and each has a ticket: a number that no coordinator of the job gives out twice.
#pragma once

#include <algorithm>
#include <compare>
#include <cstdint>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "checkpoint/manifest.h"
#include "collective/buffer.h"
#include "plan/cursor.h"
#include "plan/placement.h"
#include "ripstop/data.h"
#include "ripstop/metric.h"
#include "ripstop/pipeline.h"
#include "ripstop/transport.h"
#include "ripstop/worker.h"

namespace ripstop {

using Ticket = std::uint64_t;

enum class Purpose : std::uint8_t {
  kBoundary,  ///< Before a step, or before an evaluation between calls.
  kGradient,  ///< The pass that commits a step.
  kRepeat,    ///< A further gradient within the same step.
  kEvaluate,
  kEnd,     ///< Of the call.
  kConfer,  ///< The stages of a split model tell each other something, after a gradient.
};

/// What a worker wants to do next. All members of the roster must want the same.
struct Request {
  Purpose purpose = Purpose::kBoundary;
  Cursor cursor;
  std::uint32_t engines = 0;              ///< Of a pass.
  std::uint64_t samples = 0;              ///< Of a pass; 0 in a stream.
  std::optional<std::uint64_t> end_step;  ///< Where the call is expected to end.
  std::uint64_t draw = 0;       ///< A digest of the sampler's draw, at an epoch's first step.
  std::uint64_t layout = 0;     ///< A digest of a gradient's parameters.
  bool on_device = false;       ///< No worker can read another's sums.
  bool fused = false;           ///< A fused update follows the pass.
  bool exhausted = false;       ///< At an end: a higher limit would have let the call go on.
  bool checkpoint_due = false;  ///< At a boundary; at an end, whether there is a file to keep.
  std::string result;           ///< At an end.

  bool operator==(const Request&) const = default;
  /// Without what may differ between the stages of a split model.
  [[nodiscard]] Request across_stages() const {
    Request common = *this;
    common.layout = 0;
    common.fused = false;
    return common;
  }
};

/// A finished subtree of engines.
struct Piece {
  EngineRange engines;
  std::optional<BufferId> sum;      ///< A partial sum of gradients, unless that is on a device.
  std::optional<BufferId> tensors;  ///< Safetensors: engine 0's buffers, or what is gathered.
};

struct EngineReport {
  double weight = 0;
  Metrics metrics;
  std::optional<ShardProgress> shard;
  double took_s = 0;
};

struct TimeUse {
  double loading_s = 0;
  double computing_s = 0;
  double waiting_s = 0;
};

struct Digest {
  std::string name;
  std::optional<std::uint64_t> hash;  ///< None agrees with any.

  [[nodiscard]] bool agrees_with(const Digest& other) const {
    return name == other.name && (!hash || !other.hash || hash == other.hash);
  }
};

/// How far a worker has come within the script. Members agree on it at every barrier.
struct Whereabouts {
  std::uint32_t call = 0;
  std::uint64_t boundary = 0;  ///< The step of the last one.
  std::uint32_t barriers = 0;  ///< Since then.

  auto operator<=>(const Whereabouts&) const = default;
};

/// A note from one worker of an exchange, which the coordinator passes on to all.
struct Post {
  Ticket party = 0;
  Field note;
};

/// A message from one stage to another on the same host. The host passes it on by itself.
struct Baton {
  Ticket party = 0;
  WorkerId to = 0;
  BufferId buffer;  ///< Begins with the message, as safetensors.
  std::uint64_t size = 0;
  std::uint64_t taken = 0;  ///< How many of the receiver's own in this pass the sender has read.
};

// From a worker

struct Heartbeat {};
/// Restarts the step time limit, or with `paused` suspends it until the next pass.
struct Progress {
  bool paused = false;
};
/// How far a worker has been in the call that it enters.
enum class Reached : std::uint8_t {
  kNothing,
  kBoundary,  ///< It needs a state to go on.
  kEnd,       ///< It can only skip the call.
};
/// The script has reached its call number `call`. Answered by Skip or Admit.
struct Enter {
  std::uint32_t call = 0;
  CallSpec spec;
  std::uint32_t threads = 0;
  std::vector<Field> environment;
  std::string device;
  Reached reached = Reached::kNothing;
  std::uint32_t stages = 1;
};
/// The worker waits at a barrier. Answered by Proceed, Halt, Plan, Route, Admit, Skip or Detach.
struct Arrive {
  Request request;
  std::optional<TimeUse> last_step;
  std::optional<BufferId> offer;  ///< For its slice of a fused update after this pass.
};
struct Audited {
  std::vector<Digest> digests;
};
struct Captured {
  BufferId state;
  bool for_own_host = false;
};
struct Divided {
  Split split;
};
struct Computed {
  Piece piece;
  std::vector<EngineReport> reports;
};
struct Reduced {
  std::uint32_t slice = 0;
  BufferId sum;
};
/// Also says that the worker has come to the end of a Route.
struct Exchanged {
  Ticket party = 0;
  std::vector<Piece> pieces;  ///< On this worker's host, covering every engine once.
};
struct ExchangeFailed {
  Ticket party = 0;
  std::string reason;
  std::optional<std::uint32_t> rank;  ///< Whom it could not reach.
};
/// The answer to Recall. Outside a call, Enter follows.
struct Recalled {
  Ticket ticket = 0;
  Whereabouts at;
  std::optional<Request> request;  ///< Within a call, its last. It waits there again.
  Metrics metrics;                 ///< Of its last commit.
  bool halting = false;
  std::string device;
  std::uint32_t stages = 1;
  std::optional<Assignment> assignment;
};
/// Results for the event log that a worker has derived from an evaluation.
struct Evaluated {
  Cursor cursor;
  Metrics metrics;
};
/// How the worker updates the weights from now on, for the event log.
struct UpdatePath {
  std::string hindrance;  ///< To the fused update; empty if that runs.
};
struct StopCall {};
struct StopJob {
  std::string cause;
};
/// Start the monitor process, unless there is one.
struct WantMonitor {};
struct Leave {};
struct Finished {
  /// It led when its last loop ended. One appointed later may have been past `if is_leader()`.
  bool led = false;
};
struct Failed {
  Fault fault;
  std::optional<std::uint32_t> engine;  ///< If it happened in a micro-batch.
  std::string place;                    ///< "in step 7 (engine 2, samples 5, 9)"
  std::optional<BufferId> last_good;
};
/// Comes with the buffer's descriptor. This and the next two are for the host alone.
struct Share {
  BufferId buffer;
};
struct Unshare {
  BufferId buffer;
};
struct Export {
  std::string path;  ///< Within the run folder.
  BufferId buffer;
};

using ToCoordinator = std::variant<Heartbeat, Progress, Enter, Arrive, Audited, Captured, Computed,
                                   Reduced, Exchanged, ExchangeFailed, Post, Recalled, Evaluated,
                                   StopCall, StopJob, WantMonitor, Leave, Finished, Failed, Share,
                                   Unshare, Export, UpdatePath, Divided, Baton>;

// To a worker

struct Welcome {
  WorkerId worker = 0;
  bool leader = false;
  std::uint64_t seed = 0;
  std::uint32_t threads = 0;  ///< 0 until decided.
  std::uint32_t heartbeat_ms = 0;
  bool wants_progress = false;
  bool monitor = false;

  // Set by the worker's agent.
  std::uint32_t slot = 0;
  bool networked = false;
  std::string scratch;
};
struct Lead {
  bool leader = false;
};
/// The call has ended already, or it was split and this is its whole state.
struct Skip {
  Cursor cursor;
  std::string result;
  Metrics metrics;
  std::optional<BufferId> file;
  std::uint32_t threads = 0;
};
/// Take part in the call: from `cursor` with `state`, or else as you are. Then arrive.
struct Admit {
  Cursor cursor;
  std::vector<BufferId> state;  ///< Whole, or in parts.
  std::uint32_t threads = 0;
  std::optional<Assignment> assignment;
};
/// Decide where the model is cut.
struct Divide {};
struct Audit {};
struct Capture {
  bool for_own_host = false;  ///< The state need not travel.
};
struct Proceed {
  std::uint32_t workers = 1;
  bool on_devices = false;        ///< Some member has its model on one, so all keep their own sums.
  std::uint64_t saved_epoch = 0;  ///< Of the checkpoint that the job would return to.
};
/// Arrive at the end of the call instead.
struct Halt {};
/// Subtrees to compute, in addition to earlier ones.
struct Plan {
  std::vector<EngineRange> subtrees;
};
struct Reduce {
  std::vector<Piece> pieces;
  std::uint32_t slice = 0;
  std::uint32_t slices = 1;
};
/// To one worker of each host, or to all if their sums are on devices. The next message other than
/// a Post ends the exchange, done or not.
struct Exchange {
  Ticket party = 0;
  std::vector<WorkerId> ranks;
  std::vector<Holding> holdings;
  std::vector<Piece> pieces;          ///< This host's, which make up its holdings.
  std::string address = "127.0.0.1";  ///< Set by the worker's agent.
};
/// One worker's part in a pass through a split model.
struct Leg {
  WorkerId worker = 0;
  HostId host = 0;
  std::uint32_t stage = 0;
  EngineRange engines;
};
/// A pass of a split call. It follows the Plan, unless the stages only confer. Nothing but notes,
/// batons and bad news comes until Exchanged.
struct Route {
  Ticket party = 0;
  std::vector<Leg> legs;              ///< By stage and then by engine, which is the order of rank.
  std::string address = "127.0.0.1";  ///< Set by the worker's agent.

  [[nodiscard]] bool spans_hosts() const {
    return std::ranges::count(legs, legs.front().host, &Leg::host) != std::ssize(legs);
  }
};
/// Drop the pass, and arrive for it again.
struct Restart {};
struct Commit {
  std::vector<Piece> pieces;      ///< The sums on this host, in order, covering every engine once.
  std::vector<BufferId> tensors;  ///< Those of all pieces, in order.
  std::vector<BufferId> slices;   ///< Empty unless the pieces were reduced.
  std::vector<BufferId> offers;   ///< Of this host's workers, who share the update in this order.
  double weight = 0;
  Metrics metrics;
  std::vector<ShardProgress> shards;  ///< By engine, in a stream.
  bool halting = false;               ///< Some worker has asked to end the call.
};
/// The host has a new link to a coordinator, which has heard nothing of this worker.
struct Recall {
  Ticket ticket = 0;
};
/// The job is elsewhere. Go on alone to the next boundary or the call's end, and enter it again.
/// A stage cannot go on alone, so it drops the step.
struct Detach {};
struct Dismiss {
  Outcome outcome;
};
/// From the host, before a message that names the buffer. Comes with its descriptor.
struct Lend {
  BufferId buffer;
};
struct Revoke {
  BufferId buffer;
};

using ToWorker = std::variant<Welcome, Lead, Skip, Admit, Audit, Capture, Proceed, Halt, Plan,
                              Reduce, Exchange, Post, Commit, Recall, Detach, Dismiss, Lend, Revoke,
                              Divide, Route, Restart, Baton>;

// For net/wire.h.
constexpr Purpose last_of(Purpose /*any*/) {
  return Purpose::kConfer;
}
constexpr Reached last_of(Reached /*any*/) {
  return Reached::kEnd;
}
constexpr CallKind last_of(CallKind /*any*/) {
  return CallKind::kEvaluate;
}
constexpr Fault::Kind last_of(Fault::Kind /*any*/) {
  return Fault::Kind::kExit;
}
constexpr Outcome::Kind last_of(Outcome::Kind /*any*/) {
  return Outcome::Kind::kFailed;
}

/// The buffers that a worker must be able to open when it gets `message`.
std::vector<BufferId> buffers_named_in(const ToWorker& message);

/// The buffers of `message` that other hosts may need. Sums stay where they are.
std::vector<BufferId> buffers_to_upload(const ToCoordinator& message);

}  // namespace ripstop
