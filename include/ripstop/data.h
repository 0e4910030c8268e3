// How a job's data is described to the core, which never sees a sample.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

namespace ripstop {

inline constexpr std::uint64_t kNoLimit = UINT64_MAX;

struct DataOptions {
  std::uint64_t samples = 0;  ///< 0 for a stream.
  std::uint64_t batch_size = 1;
  /// Digests of a few samples, such as `Job::fingerprint_batches`; empty for one that failed.
  std::vector<std::string> fingerprint;
  /// The data has no length. It has a shard for each engine, which is read from front to back.
  bool streamed = false;
};

/// An epoch's samples, in an order of the caller's choice.
struct Draw {
  std::vector<std::uint64_t> samples;
  /// Where each micro-batch ends in `samples`. If empty, each takes `batch_size` of them.
  std::vector<std::uint64_t> ends;
};

/// The functions are called on the Job's thread, until the call ends.
struct StepsOptions {
  DataOptions data;
  std::uint64_t epochs = 1;
  bool shuffle = true;
  bool drop_last = false;
  std::uint64_t max_steps = kNoLimit;
  /// After a call that ended within an epoch of the same stream, read on instead of starting anew.
  bool continues_stream = false;
  /// In place of `JobOptions::engines`. It must be pure.
  std::function<std::uint32_t(std::uint64_t epoch)> engines;
  /// In place of `shuffle`. Every worker calls it once for each epoch, in order, even for those
  /// that it was not there for, so it may keep a generator of its own.
  std::function<Draw(std::uint64_t epoch, std::uint64_t seed)> draw;
};

/// Where in a stream a micro-batch is.
struct ShardPlace {
  std::uint32_t shard = 0;
  std::uint32_t shards = 1;
  std::string position;  ///< The last `ShardProgress::position`; empty at the start.
};

/// What reading a micro-batch has done to its shard. It commits with the step.
struct ShardProgress {
  std::string position;  ///< UTF-8 text from which any worker can read on.
  std::uint64_t samples = 0;
  bool ended = false;  ///< The shard has no further micro-batch in this epoch.
};

struct MicroBatch {
  std::uint32_t engine = 0;  ///< In an evaluation, the number of the batch or shard.
  std::vector<std::uint64_t> samples;
  /// In a stream it is the same for all of a shard's micro-batches in one epoch.
  std::uint64_t load_seed = 0;
  std::uint64_t compute_seed = 0;
  std::uint64_t epoch = 0;
  std::uint64_t step_in_epoch = 0;
  std::optional<ShardPlace> shard;  ///< In place of `samples`.
};

/// Where a Job stands between calls, for another Job to go on from.
struct Place {
  std::uint64_t step = 0;
  std::uint64_t epoch = 0;
  std::uint64_t step_in_epoch = 0;
  std::string shards;  ///< The positions in a stream, in the core's own words.
};

}  // namespace ripstop
