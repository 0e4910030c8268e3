// The step protocol, as one worker runs it.
//
//   job.begin_steps(options);
//   while (job.next_step()) {
//     job.begin_gradient(parameters);
//     while (auto batch = job.next_batch()) job.submit(compute(*batch));
//     for (size_t i = 0; i < parameters.size(); ++i) job.read_gradient(i, gradient[i]);
//     update();
//   }
//
// With GradientOptions::fused, one call to `job.update` replaces the last two lines.
//
// Any method that waits for other workers may throw Dismissed or JobFailed, and within a step of a
// split model StepVoided. Methods called out of order throw UsageError.
// A Job belongs to one thread, except for `stop`.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "ripstop/data.h"
#include "ripstop/metric.h"
#include "ripstop/pipeline.h"
#include "ripstop/state.h"
#include "ripstop/tensor.h"
#include "ripstop/transport.h"
#include "ripstop/update.h"
#include "ripstop/worker.h"

namespace ripstop {

struct JobOptions {
  std::uint32_t engines = 8;
  std::uint64_t seed = 0;
  std::uint64_t checkpoint_every = 0;  ///< In steps; 0 for the end of each epoch.
  Place place;                         ///< Where to begin, for a job that takes over from another.
  std::string device = "cpu";          ///< Where the model is.
  /// If not, workers may differ in software and hardware, and are not compared.
  bool exact = true;
  PipelineOptions pipeline;  ///< Evaluations between calls are not split.
};

struct Step {
  std::uint64_t index = 0;
  std::uint64_t epoch = 0;
  std::uint32_t workers = 1;  ///< When it began.
  bool on_devices = false;    ///< Some worker's device is not "cpu", so all need DeviceSums.
  bool begins_epoch = false;
  /// In a stream, this and `is_last` hold only once the gradient is committed.
  bool ends_epoch = false;
  bool is_last = false;           ///< The call runs out of epochs or steps with it.
  std::uint64_t before_seed = 0;  ///< For the code before the micro-batches.
  std::uint64_t update_seed = 0;  ///< For the code after them.
};

struct GradientOptions {
  /// With these, which must outlive the pass, the Job neither sums gradients nor gives them.
  DeviceSums* sums = nullptr;
  bool fused = false;  ///< `Job::update` may follow.
};

/// The result of one micro-batch. `Job::submit` copies what it needs.
struct Contribution {
  double weight = 0;                ///< Of the gradients; 0 leaves them out.
  std::vector<Gradient> gradients;  ///< One for each parameter; none in an evaluation.
  Metrics metrics;                  ///< A step's "loss" goes to the event log.
  /// From engine 0 of a step, the model's buffers. In an evaluation, the tensors to gather.
  std::vector<Tensor> tensors;
  std::optional<ShardProgress> shard;  ///< If the micro-batch has one.
  double loading_s = 0;                ///< For `ripstop status`.
};

class Job {
 public:
  /// `worker` and `state` must outlive the job.
  Job(Worker& worker, State& state, const JobOptions& options);
  ~Job();

  /// The single samples by which joiners and resumes recognise a data set.
  static std::vector<MicroBatch> fingerprint_batches(std::uint64_t samples);

  // Training

  /// Waits until this worker may take part, and restores the state if it has to catch up. If the
  /// call has ended already, `next_step` gives no step. Throws MismatchError.
  void begin_steps(const StepsOptions& options);

  /// The boundary, where checkpoints, hand-overs and leaving happen. None means that the call has
  /// ended. A worker that was cut off from the job gets its state here, and leaves out steps.
  std::optional<Step> next_step();
  /// The step in progress.
  [[nodiscard]] Step step() const;

  /// Leaves the loop from within a step, which all workers must do. The state is copied now, but
  /// saved only once `Worker::settle` confirms that no exception was the cause. The loop of a split
  /// model can be left only to fail.
  void leave_steps();

  /// Ends the loop on all workers at the next boundary. Any thread may call it.
  void stop();

  /// Sets the text that goes on record when this call ends.
  void set_result(std::string result);
  /// That text, also for a call that had ended before this worker came.
  [[nodiscard]] const std::string& result() const;

  /// For the code that follows a call.
  [[nodiscard]] std::uint64_t after_seed() const;
  [[nodiscard]] std::uint64_t step_index() const;
  [[nodiscard]] Place place() const;

  /// Adds an evaluation's further results to the event log, if this worker leads.
  void log_evaluation(const Metrics& metrics);

  // Passes over micro-batches

  /// Starts the step's gradient. Called again after the commit, it repeats the same micro-batches.
  void begin_gradient(std::span<const Parameter> parameters, const GradientOptions& options = {});

  /// Starts an evaluation, within a step or between calls. May restore the state. In a stream,
  /// each of its micro-batches is a whole shard.
  void begin_evaluation(const DataOptions& data, bool gather);

  /// This worker's next micro-batch, which `submit` must answer. None means that the pass is
  /// committed.
  std::optional<MicroBatch> next_batch();
  void submit(const Contribution& contribution);

  /// Up to `count` micro-batches that `next_batch` will give if the roster stays as it is.
  /// They end with the epoch, and in a stream with the step.
  [[nodiscard]] std::vector<MicroBatch> upcoming(std::size_t count) const;

  // With a split model, in place of `next_batch`

  /// This worker's next task, which `hand_on` must answer, and after a backward pass `submit` too.
  /// All stages submit the same weight, and the last one the metrics. None means that the pass is
  /// committed.
  std::optional<Task> next_task();
  /// Sends the task's result to the stage after, or for a backward pass the stage before.
  void hand_on(const Snapshot& output);

  /// After a committed pass, on all workers: sends each stage its message, and returns what each
  /// has sent to this one, valid until the next call on the Job. A stage's holders must say the
  /// same.
  std::vector<Snapshot> confer(std::span<const Snapshot> messages);

  // The committed pass, until the next one or the next boundary

  [[nodiscard]] const Metrics& metrics() const;
  /// Engine 0's buffers, or an evaluation's tensors joined along their first dimension.
  [[nodiscard]] const std::vector<Tensor>& tensors() const;
  /// What the sum of the weighted gradients is divided by.
  [[nodiscard]] double gradient_weight() const;
  [[nodiscard]] GradientForm gradient_form(std::size_t parameter) const;
  [[nodiscard]] std::vector<std::int64_t> gradient_rows(std::size_t parameter) const;
  /// Writes the whole batch's gradient: all rows if dense, and `gradient_rows` if sparse.
  void read_gradient(std::size_t parameter, void* out) const;

  // The fused update, once after a pass that was begun for it. All workers must make it alike.

  /// If not, `update` changes the caller's moments in place. If so, it only reads them, and the
  /// Job holds the new ones, in memory that it shares with the host's other workers.
  [[nodiscard]] bool update_is_shared() const;

  /// Takes one entry for each parameter of the pass. If this update and the last are shared and
  /// have the same parameters, null moments stand for those that the Job holds.
  UpdateOutcome update(std::span<const ParameterUpdate> updates, const UpdateOptions& options);

  /// A moment that the last update has left with the Job, until the next. It cannot be written, and
  /// a forked process cannot read it.
  const float* moment(std::size_t parameter, std::size_t index);

  // Internal: for the Python package. These may change with any release.

  /// Has another thread sum one dense gradient that is final while backward goes on. It must stay
  /// in place until `submit`, which needs the same weight and leaves it out, or until `withdraw`.
  void submit_early(double weight, std::size_t parameter, const Gradient& gradient);
  /// In place of `submit`, if a gradient was not final after all. `next_batch` gives this
  /// micro-batch again, and first those that were summed with it.
  void withdraw();
  /// Whether that thread would have a core to itself.
  [[nodiscard]] bool has_spare_core() const;

  /// Tells the event log what keeps the fused update from running, or with "" that it runs.
  void log_update_path(const std::string& hindrance);

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

/// As `Job::after_seed`, for a Job with that seed which has come to `step`.
std::uint64_t seed_after(std::uint64_t job_seed, std::uint64_t step);

/// Throws UsageError if an epoch would have no step.
std::uint64_t steps_per_epoch(std::uint64_t samples, std::uint64_t batch_size,
                              std::uint32_t engines, bool drop_last);

}  // namespace ripstop
