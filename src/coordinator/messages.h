// All that workers and the coordinator say to each other. docs/architecture.md tells the order.
//
// Links keep order, and the coordinator forgets a worker for good when it leaves the roster. No
// message can therefore be stale, and none needs to name its step or generation.
#pragma once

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
#include "ripstop/worker.h"

namespace ripstop {

enum class Purpose : std::uint8_t {
  kBoundary,  ///< Before a step, or before an evaluation between calls.
  kGradient,  ///< The pass that commits a step.
  kRepeat,    ///< A further gradient within the same step.
  kEvaluate,
  kEnd,  ///< Of the call.
};

/// What a worker wants to do next. All members of the roster must want the same.
struct Request {
  Purpose purpose = Purpose::kBoundary;
  Cursor cursor;
  std::uint32_t engines = 0;              ///< Of a pass.
  std::uint64_t samples = 0;              ///< Of a pass; 0 in a stream.
  std::optional<std::uint64_t> end_step;  ///< Where the call is expected to end.
  std::uint64_t draw = 0;       ///< A digest of the sampler's draw, at an epoch's first step.
  bool exhausted = false;       ///< At an end: a higher limit would have let the call go on.
  bool checkpoint_due = false;  ///< At a boundary; at an end, whether there is a file to keep.
  std::string result;           ///< At an end.

  bool operator==(const Request&) const = default;
};

/// A finished subtree of engines.
struct Piece {
  EngineRange engines;
  std::optional<BufferId> sum;      ///< A partial sum of gradients.
  std::optional<BufferId> tensors;  ///< Safetensors: engine 0's buffers, or what is gathered.
};

struct EngineReport {
  double weight = 0;
  Metrics metrics;
  std::optional<ShardProgress> shard;
};

struct TimeUse {
  double loading_s = 0;
  double computing_s = 0;
  double waiting_s = 0;
};

struct Digest {
  std::string name;
  std::uint64_t hash = 0;

  bool operator==(const Digest&) const = default;
};

// From a worker

struct Heartbeat {};
/// Restarts the step time limit, or with `paused` suspends it until the next pass.
struct Progress {
  bool paused = false;
};
/// The script has reached its call number `call`. Answered by Skip or Admit.
struct Enter {
  std::uint32_t call = 0;
  CallSpec spec;
  std::uint32_t threads = 0;
  std::vector<Field> environment;
  std::string device;
};
/// The worker waits at a barrier. Answered by Proceed, Halt, Plan or Admit.
struct Arrive {
  Request request;
  std::optional<TimeUse> last_step;
};
struct Audited {
  std::vector<Digest> digests;
};
struct Captured {
  BufferId state;
};
struct Computed {
  Piece piece;
  std::vector<EngineReport> reports;
};
struct Reduced {
  std::uint32_t slice = 0;
  BufferId sum;
};
/// Results for the event log that a worker has derived from an evaluation.
struct Evaluated {
  Cursor cursor;
  Metrics metrics;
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
/// Comes with the buffer's descriptor. This and the next two are for the server alone.
struct Share {
  BufferId buffer;
};
struct Unshare {
  BufferId buffer;
};
struct Export {
  std::string name;
  BufferId buffer;
};

using ToCoordinator = std::variant<Heartbeat, Progress, Enter, Arrive, Audited, Captured, Computed,
                                   Reduced, Evaluated, StopCall, StopJob, WantMonitor, Leave,
                                   Finished, Failed, Share, Unshare, Export>;

// To a worker

struct Welcome {
  WorkerId worker = 0;
  bool leader = false;
  std::uint64_t seed = 0;
  std::uint32_t threads = 0;  ///< 0 until decided.
  std::uint32_t heartbeat_ms = 0;
  bool wants_progress = false;
  bool monitor = false;
};
struct Lead {
  bool leader = false;
};
/// The call has ended already.
struct Skip {
  Cursor cursor;
  std::string result;
  Metrics metrics;
  std::optional<BufferId> file;
};
/// Take part in the call: from `cursor` with `state`, or else as you are. Then arrive.
struct Admit {
  Cursor cursor;
  std::optional<BufferId> state;
};
struct Audit {};
struct Capture {};
struct Proceed {
  std::uint32_t rank = 0;
  std::uint32_t workers = 1;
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
struct Commit {
  std::vector<Piece> pieces;     ///< In order, covering every engine once.
  std::vector<BufferId> slices;  ///< Empty unless the pieces were reduced.
  double weight = 0;
  Metrics metrics;
  std::vector<ShardProgress> shards;  ///< By engine, in a stream.
};
struct Dismiss {
  Outcome outcome;
};
/// From the server, before a message that names the buffer. Comes with its descriptor.
struct Lend {
  BufferId buffer;
};
struct Revoke {
  BufferId buffer;
};

using ToWorker = std::variant<Welcome, Lead, Skip, Admit, Audit, Capture, Proceed, Halt, Plan,
                              Reduce, Commit, Dismiss, Lend, Revoke>;

}  // namespace ripstop
