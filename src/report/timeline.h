#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "base/json.h"

namespace ripstop {

/// What happened to a run and its workers, by running time: seconds since the first event, without
/// the pauses between launches. Steps that were replayed count here, since they took time.
class Timeline {
 public:
  static constexpr std::size_t kMostMarks = 300;   ///< Of each kind.
  static constexpr std::size_t kMostStays = 1024;  ///< Of lost workers, and of the others.
  static constexpr std::size_t kMostPeriods = 800;

  /// Throws FormatError, and then has not changed.
  void take(const json::object& event);

  /// The state in which the last launch ended, if it did.
  [[nodiscard]] const std::optional<std::string>& ending() const { return ending_; }

  /// Adds these keys:
  /// - `first_time` and `last_time`, in Unix seconds, and `running_s`;
  /// - `message`: that of the last launch's end;
  /// - `federated`: whether the steps are rounds, and the workers nodes;
  /// - `marks`: events other than steps and evaluations, each with `at_s`, `launch` and `kind`.
  ///   That is the event's name, or "loss" for a worker that did not leave in good order;
  /// - `counts`: of each kind, including the marks that a limit left out;
  /// - `stays`: `launch`, `worker`, `from_s`, `to_s`, `lost`, the `lane` to draw it in, and the
  ///   `cause` and `message` of its end; `all_stays` counts them before the limit;
  /// - `periods`: [from, to, samples per second, fewest workers, most workers], with gaps between
  ///   launches;
  /// - `samples_per_s`: over all periods.
  void describe(json::object& report) const;

 private:
  /// A worker's time in the roster.
  struct Stay {
    std::uint64_t launch;
    std::uint64_t worker;
    double from_s;
    double to_s;
    bool lost = false;
    std::string cause;
    std::string message;
  };
  struct Period {
    double from_s;
    double to_s;
    double busy_s;
    double samples;
    double fewest_workers;
    double most_workers;
  };

  void take_step(const json::object& event);
  void take_leave(std::uint64_t worker, const json::object& event);
  void mark(std::string_view kind, const json::object& event);
  void end_launch();
  void describe_stays(json::object& report) const;
  void describe_periods(json::object& report) const;

  std::optional<double> first_time_;
  double last_time_ = 0;
  double now_s_ = 0;
  std::uint64_t launch_ = 0;
  std::optional<double> last_step_s_;  // In this launch.
  std::optional<std::string> ending_;
  std::string message_;
  bool federated_ = false;
  std::map<std::string, std::vector<json::object>, std::less<>> marks_;
  std::uint64_t marked_ = 0;
  std::map<std::uint64_t, Stay> present_;
  std::vector<Stay> past_;
  std::vector<Period> steps_;
};

}  // namespace ripstop
