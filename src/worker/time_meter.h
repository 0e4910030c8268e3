#pragma once

#include <algorithm>
#include <chrono>
#include <optional>
#include <utility>

#include "coordinator/messages.h"

namespace ripstop {

/// Tells where a worker's time goes from one boundary to the next. It decides nothing.
class TimeMeter {
 public:
  using Clock = std::chrono::steady_clock;

  void add_loading(double seconds) { use_.loading_s += seconds; }
  void add_waiting(Clock::time_point since) { use_.waiting_s += seconds_since(since); }

  /// The use since the previous lap, if there was one.
  std::optional<TimeUse> lap() {
    TimeUse use = std::exchange(use_, {});
    const std::optional<Clock::time_point> start = std::exchange(start_, Clock::now());
    if (!start) return std::nullopt;
    use.computing_s = std::max(0.0, seconds_since(*start) - use.loading_s - use.waiting_s);
    return use;
  }

 private:
  static double seconds_since(Clock::time_point then) {
    return std::chrono::duration<double>(Clock::now() - then).count();
  }

  std::optional<Clock::time_point> start_;
  TimeUse use_;
};

}  // namespace ripstop
