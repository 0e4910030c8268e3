// What a Job holds. job.cpp has its calls and boundaries, and job_passes.cpp its passes.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "plan/sample_order.h"
#include "ripstop/job.h"
#include "worker/pass.h"
#include "worker/session.h"

namespace ripstop {

/// Throws UsageError if the data set is empty or the batch size is out of range.
void check_data(std::uint64_t samples, std::uint64_t batch_size);

/// A flag as the user wrote it, for the record of a call's settings.
inline std::string text_of_flag(bool flag) {
  return flag ? "True" : "False";
}

class Job::Impl {
 public:
  /// The open call to `begin_steps`.
  struct Loop {
    SampleOrder order;
    std::uint64_t first_step = 0;
    std::uint64_t end_step = 0;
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
        cursor{options.first_step, options.first_epoch, 0},
        memory(session.link()) {}

  /// Enters the script's next call. Returns its record if it has ended already.
  std::optional<Skip> enter(CallKind kind, const DataOptions& data, std::uint64_t epochs,
                            std::vector<Field> settings);
  [[nodiscard]] Request boundary_request() const;
  [[nodiscard]] Request end_request() const;
  void close_loop();

  void begin_pass(const Request& request, GradientMemory* gradient_memory);
  void finish_pass();
  /// Drops the last pass, which must be whole.
  void drop_pass();
  [[nodiscard]] const Pass& committed_pass() const;
  [[nodiscard]] MicroBatch training_batch(const Cursor& at, std::uint32_t engine) const;
  [[nodiscard]] MicroBatch batch_of_pass(std::uint32_t engine) const;
  void describe_batch(const MicroBatch& batch);
  void describe_update();

  Session& session;
  State& state;
  JobOptions options;
  std::optional<std::uint32_t> number;
  Cursor cursor;
  std::string result;
  std::optional<Loop> loop;
  std::atomic<bool> looping = false;  // Whether there is a `loop`, for other threads.

  GradientMemory memory;
  SampleOrder evaluation;
  Purpose purpose = Purpose::kGradient;
  std::optional<Pass> pass;
  std::optional<SkippedEvaluation> skipped_evaluation;
};

}  // namespace ripstop
