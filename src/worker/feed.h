#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "plan/sample_order.h"
#include "ripstop/job.h"

namespace ripstop {

/// Throws UsageError if the data set is empty or the batch size is out of range.
void check_data(const DataOptions& data);
void check_engines(std::uint32_t engines);

/// A Job's training data: which micro-batches each step has, and what of that must be carried.
///
/// An epoch's order is computed, drawn by the caller, or left to a stream. The first needs no
/// state. For the others, the draw or the positions go with the state while the epoch lasts.
class Feed {
 public:
  explicit Feed(const JobOptions& job);

  /// Begins a call. Throws UsageError.
  void open(StepsOptions options, const Cursor& first);
  /// Ends it, and makes the draws that this worker has missed.
  void close(const Cursor& end);

  /// What a joiner's or a resume's call must have in common with this one.
  [[nodiscard]] std::vector<Field> settings() const;
  [[nodiscard]] const std::vector<std::string>& fingerprint() const {
    return options_.data.fingerprint;
  }
  [[nodiscard]] bool exhausted_at(const Cursor& cursor) const;
  /// The step at which the call is expected to end, if that can be told.
  [[nodiscard]] std::optional<std::uint64_t> end_step() const { return end_step_; }

  /// The job will not return to before that epoch.
  void forget_draws_before(std::uint64_t epoch);

  /// Plans the step. The methods below are about that step, or later ones of its epoch.
  void prepare(const Cursor& step);
  [[nodiscard]] bool streamed() const { return options_.data.streamed; }
  [[nodiscard]] std::uint32_t engines_at(const Cursor& step) const;
  /// 0 in a stream, where only the commit knows.
  [[nodiscard]] std::uint64_t samples_at(const Cursor& step) const;
  /// Not 0 if the step begins a drawn epoch. Workers must agree on it.
  [[nodiscard]] std::uint64_t draw_digest(const Cursor& step) const;
  [[nodiscard]] MicroBatch batch(const Cursor& step, std::uint32_t engine) const;
  /// Not for a stream.
  [[nodiscard]] Cursor after(const Cursor& step) const { return order_.after(step); }
  /// Returns the next step. `progress` has an item for each engine of a stream.
  Cursor commit(const Cursor& step, std::span<const ShardProgress> progress);

  void add_to(Snapshot& snapshot, const Cursor& next) const;
  /// Removes what `add_to` has added.
  void take_from(Snapshot& snapshot);
  [[nodiscard]] std::string shards() const;

 private:
  [[nodiscard]] std::uint32_t engines_in(std::uint64_t epoch) const;
  [[nodiscard]] SampleOrder order_in(std::uint64_t epoch) const;
  [[nodiscard]] Draw draw_next();
  [[nodiscard]] std::size_t drawn_before(std::uint64_t position) const;
  void look_ahead(const Cursor& first);
  void read_shards(const std::string& text);

  std::uint32_t engines_;
  std::uint64_t seed_;
  StepsOptions options_;
  std::uint64_t step_limit_ = 0;
  std::uint64_t epoch_limit_ = 0;
  std::optional<std::uint64_t> end_step_;
  std::vector<Field> engine_settings_;

  SampleOrder order_;  // With a draw, of positions in that.
  Draw draw_;
  std::uint64_t next_draw_ = 0;
  // By epoch. The stages of a split model may go back, and a sampler need not repeat itself.
  std::optional<std::map<std::uint64_t, Draw>> past_draws_;
  std::vector<ShardPlace> unended_;  // As of the last commit.
  std::vector<ShardPlace> reading_;  // As of the step's start, by engine.
};

}  // namespace ripstop
