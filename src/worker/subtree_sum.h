#pragma once

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "collective/gradient_sum.h"
#include "plan/placement.h"
#include "worker/buffer_pool.h"

namespace ripstop {

/// Folds the engines of one subtree after the other into shared buffers, keeping a stack of at most
/// log2(engines) + 1 partial sums.
///
/// Each parameter is a bucket of its own: its gradient may come early, while backward goes on, and
/// is then folded by a thread of this object.
class SubtreeSum {
 public:
  SubtreeSum(const GradientLayout& layout, BufferPool& pool) : layout_(layout), pool_(pool) {}
  ~SubtreeSum();

  /// The gradient's memory must stay valid until `add` or `clear`.
  void add_early(EngineRange subtree, std::uint32_t engine, double weight, std::size_t parameter,
                 const Gradient& gradient);
  /// Adds the engine's other gradients.
  void add(EngineRange subtree, const WeightedGradients& latest);

  /// The sum of the subtree that has just ended, if it was folded here.
  std::shared_ptr<const Buffer> take();
  /// Forgets the subtree so far.
  void clear();

 private:
  /// A subtree's sum, which waits for its right sibling.
  struct Pending {
    std::uint32_t engine;
    std::shared_ptr<const Buffer> buffer;
  };
  /// The engine that is being added.
  struct Fold {
    std::uint32_t engine;
    double weight;
    std::size_t target;  // In `pending_`.
    std::vector<PartialSum> earlier;
    std::vector<bool> begun;  // By parameter.
  };

  void begin(EngineRange subtree, std::uint32_t engine, double weight);
  void fold(std::size_t parameter, const Gradient& gradient) const;
  /// Folds the next early gradient. Returns false if there is none.
  bool fold_queued(std::unique_lock<std::mutex>& lock);
  void serve();

  const GradientLayout& layout_;
  BufferPool& pool_;
  std::vector<Pending> pending_;
  std::optional<Fold> fold_;

  std::mutex mutex_;  // Guards the next three.
  std::deque<std::pair<std::size_t, Gradient>> queue_;
  std::uint32_t folding_ = 0;
  bool closing_ = false;
  std::condition_variable changed_;
  std::thread thread_;
};

}  // namespace ripstop
