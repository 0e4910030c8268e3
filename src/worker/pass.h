#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <vector>

#include "collective/gradient_sum.h"
#include "ripstop/job.h"
#include "worker/buffer_pool.h"
#include "worker/gathered.h"
#include "worker/session.h"

namespace ripstop {

/// What gradient passes keep from step to step.
struct GradientMemory {
  explicit GradientMemory(Link& link) : sums(link), model_buffers(link) {}

  std::vector<Parameter> parameters;
  GradientLayout layout{{}};
  BufferPool sums;
  BufferPool model_buffers;
};

/// One worker's side of a round: it works through the subtrees that it is given, publishes each as
/// a piece, and holds the committed result.
///
/// It must begin after a barrier. Only then have all workers finished reading the pooled buffers.
class Pass {
 public:
  /// Without `memory`, it is an evaluation.
  Pass(Session& session, const Plan& plan, GradientMemory* memory);

  /// Blocks until there is an engine to compute, or the round is committed.
  std::optional<std::uint32_t> next_engine();
  void submit(const Contribution& contribution);

  /// Up to `count` engines that are planned and not yet begun.
  [[nodiscard]] std::vector<std::uint32_t> queued(std::size_t count) const;
  [[nodiscard]] bool evaluates() const { return memory_ == nullptr; }
  [[nodiscard]] bool committed() const { return commit_.has_value(); }

  // These need the commit.
  [[nodiscard]] const Commit& commit() const { return commit_.value(); }
  [[nodiscard]] const std::vector<Tensor>& tensors() const;
  [[nodiscard]] const std::vector<PartialSum>& sums() const { return sums_; }
  void read_gradient(std::size_t parameter, void* out) const;

 private:
  /// A subtree's sum, which waits for its right sibling.
  struct Pending {
    std::uint32_t engine;
    std::shared_ptr<const Buffer> buffer;
  };

  void fold(std::uint32_t engine, const Contribution& contribution);
  void publish_piece();
  void open_sums(const std::vector<Piece>& pieces);
  void reduce(const Reduce& order);
  void accept(Commit commit);
  const Buffer& hold(std::shared_ptr<const Buffer> buffer);

  Session& session_;
  GradientMemory* memory_;
  std::deque<EngineRange> subtrees_;
  bool computing_ = false;

  Computed piece_;  // The first of `subtrees_`, so far.
  std::vector<Pending> pending_;
  Gathered gathered_;

  std::vector<std::shared_ptr<const Buffer>> held_;
  const Buffer* reduced_ = nullptr;
  std::vector<PartialSum> sums_;
  std::vector<std::span<const std::byte>> slices_;
  std::vector<Tensor> model_buffers_;
  std::optional<Commit> commit_;
};

}  // namespace ripstop
