#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <stop_token>
#include <thread>
#include <utility>

#include "net/event_loop.h"

namespace ripstop::federated {

/// Runs long work on one thread, in order, so that the loop stays free to answer.
class Chores {
 public:
  /// Runs on the loop afterwards, unless this object is gone by then.
  using Sequel = std::function<void()>;
  using Chore = std::function<Sequel(const std::stop_token&)>;

  explicit Chores(EventLoop& loop)
      : loop_(loop), thread_([this](const std::stop_token& stop) { serve(stop); }) {}

  void add(Chore chore) {
    const std::scoped_lock lock(mutex_);
    queue_.push_back(std::move(chore));
    added_.notify_one();
  }

 private:
  void serve(const std::stop_token& stop) {
    while (const Chore chore = next(stop)) {
      loop_.post([sequel = chore(stop), stop] {
        if (!stop.stop_requested()) sequel();
      });
    }
  }

  Chore next(const std::stop_token& stop) {
    std::unique_lock lock(mutex_);
    added_.wait(lock, stop, [this] { return !queue_.empty(); });
    if (stop.stop_requested()) return nullptr;
    Chore chore = std::move(queue_.front());
    queue_.pop_front();
    return chore;
  }

  EventLoop& loop_;
  std::mutex mutex_;
  std::condition_variable_any added_;
  std::deque<Chore> queue_;
  std::jthread thread_;
};

}  // namespace ripstop::federated
