// A model that is split into stages, of which each worker holds one.
//
//   job.begin_gradient(parameters_of_this_stage);
//   while (auto task = job.next_task()) {
//     if (task->backward) {
//       job.hand_on(backward(*task));
//       job.submit(gradients_of_this_stage());
//     } else {
//       job.hand_on(forward(*task));
//     }
//   }
//
// Between calls every worker has the whole state, as a private mapping of a checkpoint that costs
// no memory until it is read. Within a call it keeps only its stage.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "ripstop/data.h"
#include "ripstop/state.h"

namespace ripstop {

/// The order in which a worker takes its forward and backward passes. No result depends on it.
enum class Schedule : std::uint8_t {
  kOneForwardOneBackward,  ///< Stage s of S holds the activations of S - s micro-batches.
  kGPipe,                  ///< All forward passes come first.
  kSerial,                 ///< One micro-batch at a time, so all stages but one are idle.
};

/// What the event log says of a stage.
struct StageSummary {
  std::string first_layer;
  std::string last_layer;
  std::uint32_t layers = 0;
  std::uint64_t parameters = 0;
  double time_s = 0;  ///< Expected, for one micro-batch.
  std::uint64_t memory_bytes = 0;

  bool operator==(const StageSummary&) const = default;
};

struct Split {
  std::vector<StageSummary> stages;
  std::string layout;  ///< Where the cuts are, in the program's own words.

  bool operator==(const Split&) const = default;
};

struct Assignment {
  std::uint32_t stage = 0;
  Split split;
};

/// The program's side of a split. A `Job` calls it on the caller's thread, at boundaries.
class Splitter {
 public:
  virtual ~Splitter() = default;

  /// Decides the cuts for all workers. It is asked of one, which has the whole state.
  virtual Split survey() = 0;

  /// From now on `State::capture` gives that stage's part, and `State::restore` takes it. Parts are
  /// joined by name, so what two stages both have must be equal. The rest of the state may be freed
  /// once a step begins or a part is restored. Without an assignment, the state is whole again
  /// after the next `restore`, if anything has been freed.
  virtual void assign(const std::optional<Assignment>& assignment) = 0;
};

struct PipelineOptions {
  std::uint32_t stages = 1;
  Schedule schedule = Schedule::kOneForwardOneBackward;
  Splitter* splitter = nullptr;  ///< With several stages. It must outlive the Job.
};

/// One stage's forward or backward pass over one micro-batch. An evaluation has backward passes
/// too, which only keep the early stages from running ahead.
struct Task {
  bool backward = false;
  /// A pass begins again when a worker is lost. All earlier forward passes are then void.
  bool first = false;
  MicroBatch batch;
  /// From the stage before, or for a backward pass the stage after. Valid until `Job::hand_on`.
  Snapshot received;
};

}  // namespace ripstop
