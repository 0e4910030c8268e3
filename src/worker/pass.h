#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <vector>

#include "collective/gradient_sum.h"
#include "collective/host_exchange.h"
#include "ripstop/job.h"
#include "worker/buffer_pool.h"
#include "worker/fused_update.h"
#include "worker/gathered.h"
#include "worker/session.h"
#include "worker/subtree_sum.h"

namespace ripstop {

/// What gradient passes keep from step to step.
struct GradientMemory {
  explicit GradientMemory(Link& link) : sums(link), replicas(link), model_buffers(link) {}

  std::vector<Parameter> parameters;
  GradientLayout layout{{}};
  DeviceSums* device_sums = nullptr;
  BufferPool sums;
  BufferPool replicas;
  BufferPool model_buffers;
  SubtreeSum subtree{layout, sums};
  std::uint32_t recalls = 0;  ///< The session's, when the pools were last used.
};

/// One worker's side of a round: it works through the subtrees that it is given, publishes each as
/// a piece, and holds the committed result.
///
/// It must begin after a barrier. Only then have all workers finished reading the pooled buffers.
class Pass {
 public:
  /// Without `memory`, it is an evaluation.
  Pass(Session& session, const Plan& plan, GradientMemory* memory);

  /// Forgets all, and begins again.
  void begin(const Plan& plan);

  /// Blocks until there is an engine to compute, or the round is committed.
  std::optional<std::uint32_t> next_engine();
  /// Takes the next engine that is planned, without looking for messages.
  std::uint32_t begin_engine();
  void submit_early(double weight, std::size_t parameter, const Gradient& gradient);
  void submit(const Contribution& contribution);
  /// Goes back to the first engine of the subtree in progress.
  void restart_subtree();

  /// Up to `count` engines that are planned and not yet begun.
  [[nodiscard]] std::vector<std::uint32_t> queued(std::size_t count) const;
  /// The engines that it was given at first.
  [[nodiscard]] EngineRange share() const { return share_; }
  [[nodiscard]] bool evaluates() const { return memory_ == nullptr; }
  [[nodiscard]] bool committed() const { return commit_.has_value(); }

  // These need the commit.
  [[nodiscard]] const Commit& commit() const { return commit_.value(); }
  [[nodiscard]] const std::vector<Tensor>& tensors() const;
  [[nodiscard]] const std::vector<PartialSum>& sums() const { return sums_; }
  [[nodiscard]] const Offers& offers() const { return offers_; }
  void read_gradient(std::size_t parameter, void* out) const;

 private:
  void handle(ToWorker message);
  /// Returns the message that has broken it off, if one has.
  std::optional<ToWorker> exchange(const Exchange& order);
  std::vector<Piece> exchange_between_hosts(const Exchange& order, Party& party);
  [[nodiscard]] std::uint32_t engine() const;
  void check_computing(double weight) const;
  void publish_piece();
  void open_sums(const std::vector<Piece>& pieces);
  void reduce(const Reduce& order);
  void accept(Commit commit);
  const Buffer& hold(std::shared_ptr<const Buffer> buffer);

  Session& session_;
  GradientMemory* memory_;
  std::deque<EngineRange> subtrees_;
  EngineRange share_;
  bool computing_ = false;
  std::chrono::duration<double> computing_since_{};

  Computed piece_;  // The first of `subtrees_`, so far.
  Gathered gathered_;

  std::vector<std::shared_ptr<const Buffer>> held_;
  std::vector<SharedSum> exchanged_;
  const Buffer* reduced_ = nullptr;
  std::vector<PartialSum> sums_;
  std::vector<std::span<const std::byte>> slices_;
  Offers offers_;
  std::vector<Tensor> model_buffers_;
  std::optional<Commit> commit_;
};

}  // namespace ripstop
