#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "base/json.h"
#include "report/events.h"

namespace ripstop {

/// The metrics of each Job by step. A replay supersedes what it repeats.
class Curves {
 public:
  static constexpr std::size_t kMostJobs = 16;
  static constexpr std::size_t kMostNames = 24;  ///< Of a phase, besides loss and accuracy.
  static constexpr std::size_t kMostBuckets = 400;

  void take(const Measurement& measurement);

  /// Adds these keys:
  /// - `steps`: those done, by all Jobs;
  /// - `jobs`: each has `steps`, and curves by name in `training` and `validation`;
  /// - `curves_left_out`: whether a limit was reached.
  ///
  /// A curve has `last`, the count of values that were `not_finite`, and `buckets` of neighbouring
  /// values, as [first step, last step, mean, lowest, highest]. Steps are those done, and the other
  /// three are null if no value was finite.
  void describe(json::object& report) const;

 private:
  struct Point {
    Position position;
    double value;
  };
  using Phase = std::map<std::string, std::vector<Point>, std::less<>>;
  struct Job {
    Phase training;
    Phase validation;
  };

  void forget_after(const Position& position);
  static json::object describe(const Phase& phase);

  Course course_;
  std::map<std::uint64_t, Job> jobs_;
  bool left_out_ = false;
};

}  // namespace ripstop
