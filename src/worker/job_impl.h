// What a Job holds. job.cpp has its calls and boundaries, job_passes.cpp its passes, and
// job_stages.cpp those of a split model.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "plan/sample_order.h"
#include "ripstop/job.h"
#include "worker/feed.h"
#include "worker/pass.h"
#include "worker/session.h"
#include "worker/stage_executor.h"

namespace ripstop {

/// As a State, it is the caller's together with the feed's.
class Job::Impl : public State {
 public:
  /// The open call to `begin_steps`.
  struct Loop {
    std::uint64_t first_step = 0;
    std::optional<Cursor> step;  // The one in progress.
    Proceed place;

    /// Whether the step in progress has its gradient.
    [[nodiscard]] bool committed(const Cursor& next) const { return step != next; }
  };

  /// An evaluation that had ended before this worker came.
  struct SkippedEvaluation {
    Metrics metrics;
    std::shared_ptr<const Buffer> file;
    std::vector<Tensor> tensors;
  };

  Impl(Session& session, State& state, const JobOptions& options)
      : session(session),
        state(state),
        options(options),
        cursor{options.place.step, options.place.epoch, options.place.step_in_epoch},
        feed(std::make_shared<Feed>(options)),
        memory(session.link()),
        fused(session),
        executor(session) {}

  Snapshot capture() override;
  void restore(const Snapshot& snapshot) override;
  [[nodiscard]] bool is_common(const Tensor& tensor) const override {
    return fused.shows(tensor.data) || state.is_common(tensor);
  }

  /// Enters the script's next call. Returns its record if it has ended already.
  std::optional<Skip> enter(CallSpec spec, const DataOptions& data);
  void admit(const Admit& admission);
  /// Takes the end of a training call from its record.
  void skip_loop(const Skip& skip);
  void skip_evaluation(Skip skip);
  [[nodiscard]] bool checkpoint_due(std::uint64_t step, bool begins_epoch) const;
  [[nodiscard]] Request boundary_request() const;
  [[nodiscard]] Request end_request() const;
  void close_loop();
  /// Returns whether a step has begun. If not, and the loop is still open, it must be called again.
  bool cross_boundary();
  /// Follows the answer to entering the call again.
  void catch_up(const ToWorker& answer);

  void begin_pass(const Request& request, GradientMemory* gradient_memory,
                  std::optional<BufferId> offer = {});
  void finish_pass();
  /// Drops the last pass, which must be whole.
  void drop_pass();
  [[nodiscard]] const Pass& committed_pass() const;
  [[nodiscard]] MicroBatch batch_of_pass(std::uint32_t engine) const;
  void describe_batch(const MicroBatch& batch);
  void describe_update();

  std::optional<Task> take_task();
  std::vector<Snapshot> confer(std::span<const Snapshot> messages);
  std::vector<Square> gather_squares(const std::vector<Square>& own);

  Session& session;
  State& state;
  JobOptions options;
  std::optional<std::uint32_t> number;
  Cursor cursor;
  std::shared_ptr<Feed> feed;  // The session needs it to report a fault, even after the Job.
  std::string result;
  std::optional<Loop> loop;
  std::atomic<bool> looping = false;  // Whether there is a `loop`, for other threads.

  GradientMemory memory;
  FusedUpdate fused;
  std::size_t offers = 0;  // In the last step's commit: this host's workers, if it was fused.
  SampleOrder evaluation;
  bool evaluates_stream = false;
  Purpose purpose = Purpose::kGradient;
  std::optional<Pass> pass;
  std::optional<SkippedEvaluation> skipped_evaluation;

  StageExecutor executor;
  bool routed = false;                   // The executor has begun the pass.
  std::optional<ToWorker> interruption;  // For the next task.
  std::vector<Received> answers;         // Of the last conference.
};

}  // namespace ripstop
