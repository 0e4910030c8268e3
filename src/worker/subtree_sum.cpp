#include "worker/subtree_sum.h"

#include <bit>
#include <utility>

#include <fmt/format.h>

#include "ripstop/errors.h"

namespace ripstop {

SubtreeSum::~SubtreeSum() {
  if (!thread_.joinable()) return;
  {
    const std::scoped_lock lock(mutex_);
    closing_ = true;
  }
  changed_.notify_all();
  thread_.join();
}

void SubtreeSum::begin(EngineRange subtree, std::uint32_t engine, double weight) {
  if (fold_) {
    if (fold_->weight != weight) throw UsageError("a micro-batch has been given two weights");
    return;
  }
  // As in a binary counter, each trailing one of the engine's place completes a level of the tree.
  // The last engine completes all, because the tree's right edge may be ragged.
  const auto completed = engine + 1 == subtree.end
                             ? pending_.size()
                             : static_cast<std::size_t>(std::countr_one(engine - subtree.begin));
  Fold fold{
      engine, weight, pending_.size() - completed, {}, std::vector<bool>(layout_.parameters())};
  for (const Pending& sum : std::span(pending_).subspan(fold.target)) {
    fold.earlier.push_back({sum.engine, sum.buffer->bytes});
  }
  if (completed == 0) pending_.push_back({engine, pool_.take(layout_.size_bytes())});
  fold_ = std::move(fold);
}

void SubtreeSum::fold(std::size_t parameter, const Gradient& gradient) const {
  layout_.fold(fold_->earlier, parameter, {fold_->engine, fold_->weight, gradient},
               pending_[fold_->target].buffer->bytes);
}

void SubtreeSum::add_early(EngineRange subtree, std::uint32_t engine, double weight,
                           std::size_t parameter, const Gradient& gradient) {
  begin(subtree, engine, weight);
  if (gradient.form != GradientForm::kDense || parameter >= layout_.parameters() ||
      fold_->begun[parameter]) {
    throw UsageError(fmt::format(
        "an early gradient must be dense and come once, unlike that of parameter {}", parameter));
  }
  fold_->begun[parameter] = true;
  if (!thread_.joinable()) thread_ = std::thread([this] { serve(); });
  {
    const std::scoped_lock lock(mutex_);
    queue_.emplace_back(parameter, gradient);
  }
  changed_.notify_all();
}

bool SubtreeSum::fold_queued(std::unique_lock<std::mutex>& lock) {
  if (queue_.empty()) return false;
  const auto [parameter, gradient] = queue_.front();
  queue_.pop_front();
  ++folding_;
  lock.unlock();
  fold(parameter, gradient);
  lock.lock();
  if (--folding_ == 0) changed_.notify_all();
  return true;
}

void SubtreeSum::serve() {
  for (std::unique_lock lock(mutex_); !closing_;) {
    if (!fold_queued(lock)) changed_.wait(lock);
  }
}

void SubtreeSum::add(EngineRange subtree, const WeightedGradients& latest) {
  if (latest.weight != 0 && latest.gradients.size() != layout_.parameters()) {
    throw UsageError(fmt::format("a micro-batch has {} gradients for {} parameters",
                                 latest.gradients.size(), layout_.parameters()));
  }
  begin(subtree, latest.engine, latest.weight);
  for (std::size_t i = 0; i < layout_.parameters(); ++i) {
    if (!fold_->begun[i]) fold(i, latest.weight != 0 ? latest.gradients[i] : Gradient{});
  }
  std::unique_lock lock(mutex_);
  while (fold_queued(lock)) {
  }
  changed_.wait(lock, [this] { return folding_ == 0; });
  pending_.resize(fold_->target + 1);
  fold_.reset();
}

std::shared_ptr<const Buffer> SubtreeSum::take() {
  return pending_.empty() ? nullptr : std::exchange(pending_, {}).front().buffer;
}

void SubtreeSum::clear() {
  std::unique_lock lock(mutex_);
  queue_.clear();
  changed_.wait(lock, [this] { return folding_ == 0; });
  pending_.clear();
  fold_.reset();
}

}  // namespace ripstop
