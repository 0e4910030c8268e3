// Reads events.jsonl, and works out where each step and evaluation belongs in the run.
#pragma once

#include <compare>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include "base/json.h"

namespace ripstop {

/// The lines of a log that are no events.
struct LogDamage {
  std::uint64_t lines = 0;
  bool cut_off = false;  ///< The last one is unfinished. It is not among `lines`.
};

/// Gives `take` each event, which is valid until it returns. If it throws FormatError, the line
/// counts as damaged. Throws StorageError.
LogDamage read_events(const std::filesystem::path& directory,
                      const std::function<void(const json::object&)>& take);

/// Empty if the key is missing or holds no string.
std::string_view text_at(const json::object& event, std::string_view key);

/// NaN if the key is missing or holds no number.
double number_at(const json::object& event, std::string_view key);

/// A moment of the script. Positions only rise, unless the job replays.
struct Position {
  std::uint64_t call = 0;
  std::uint64_t steps_done = 0;  ///< By the call's Job.

  auto operator<=>(const Position&) const = default;
};

/// What a `step` or an `eval` event says.
struct Measurement {
  struct Value {
    std::string_view name;  ///< Points into the event.
    double number;          ///< NaN for null.
  };

  bool training = false;
  std::uint64_t job = 0;  ///< Which of the script's Jobs.
  Position before;
  Position after;
  std::vector<Value> values;
};

/// None for other events. Throws FormatError.
std::optional<Measurement> measurement_of(const json::object& event);

/// Follows a run through its measurements.
class Course {
 public:
  /// Returns whether it is a replay, which voids all that was measured after its `before`.
  bool follow(const Measurement& measurement) {
    return measurement.before < std::exchange(end_, measurement.after);
  }

 private:
  Position end_;
};

}  // namespace ripstop
