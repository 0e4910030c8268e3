#include "plan/schedule.h"

#include <algorithm>
#include <optional>

#include <fmt/format.h>

namespace ripstop {
namespace {

std::string describe(std::uint32_t stage, Action action) {
  return fmt::format("the {} pass of engine {} at stage {}",
                     action.backward ? "backward" : "forward", action.engine, stage);
}

/// When each action has ended; 0 until it has.
class Clocks {
 public:
  Clocks(std::uint32_t stages, std::uint32_t engines)
      : stages_(stages), engines_(engines), ends_(std::size_t{2} * stages * engines) {}

  std::uint64_t& end_of(std::uint32_t stage, Action action) {
    return ends_[(((std::size_t{stage} * engines_) + action.engine) * 2) +
                 (action.backward ? 1 : 0)];
  }

  /// When its input is there, if it is.
  std::optional<std::uint64_t> ready(std::uint32_t stage, Action action) {
    if (!action.backward && stage == 0) return 0;
    const bool turns = action.backward && stage + 1 == stages_;
    const std::uint64_t end = turns ? end_of(stage, {false, action.engine})
                                    : end_of(action.backward ? stage + 1 : stage - 1, action);
    return end != 0 ? std::optional(end) : std::nullopt;
  }

  std::string first_missing() {
    for (std::uint32_t stage = 0; stage < stages_; ++stage) {
      for (std::uint32_t i = 0; i < 2 * engines_; ++i) {
        const Action action{i % 2 == 1, i / 2};
        if (end_of(stage, action) == 0) return "nobody takes " + describe(stage, action);
      }
    }
    return {};
  }

 private:
  std::uint32_t stages_;
  std::uint32_t engines_;
  std::vector<std::uint64_t> ends_;
};

struct Runner {
  std::size_t next = 0;
  std::uint64_t now = 0;
  std::uint32_t in_flight = 0;
};

}  // namespace

std::uint32_t most_in_flight(Schedule schedule, std::uint32_t stage, std::uint32_t stages,
                             std::uint32_t engines) {
  if (schedule == Schedule::kGPipe) return engines;
  return std::min(engines, schedule == Schedule::kSerial ? 1 : stages - stage);
}

Lane lane_for(Schedule schedule, std::uint32_t stage, std::uint32_t stages, EngineRange engines) {
  const std::uint32_t ahead = most_in_flight(schedule, stage, stages, engines.size());
  Lane lane{stage, {}};
  for (std::uint32_t forward = engines.begin, backward = forward; backward < engines.end;) {
    const bool goes_back = forward == engines.end || forward - backward == ahead;
    lane.actions.push_back({goes_back, goes_back ? backward++ : forward++});
  }
  return lane;
}

Rehearsal rehearse(std::span<const Lane> lanes, std::uint32_t stages, std::uint32_t engines) {
  Rehearsal result{.peaks = std::vector<std::uint32_t>(lanes.size())};
  Clocks clocks(stages, engines);
  std::vector<Runner> runners(lanes.size());
  for (bool moved = true; std::exchange(moved, false);) {
    for (std::size_t i = 0; i < lanes.size(); ++i) {
      const auto& [stage, actions] = lanes[i];
      for (Runner& runner = runners[i]; runner.next < actions.size(); ++runner.next) {
        const Action action = actions[runner.next];
        if (stage >= stages || action.engine >= engines || clocks.end_of(stage, action) != 0) {
          return {.fault = describe(stage, action) + " is one too many"};
        }
        const std::optional<std::uint64_t> ready = clocks.ready(stage, action);
        if (!ready) break;
        runner.now = std::max(runner.now, *ready) + (action.backward ? 2 : 1);
        clocks.end_of(stage, action) = runner.now;
        runner.in_flight = action.backward ? runner.in_flight - 1 : runner.in_flight + 1;
        result.peaks[i] = std::max(result.peaks[i], runner.in_flight);
        result.length = std::max(result.length, runner.now);
        moved = true;
      }
    }
  }
  for (std::size_t i = 0; i < lanes.size(); ++i) {
    if (runners[i].next == lanes[i].actions.size()) continue;
    return {.fault = describe(lanes[i].stage, lanes[i].actions[runners[i].next]) +
                     " would wait for ever"};
  }
  result.fault = clocks.first_missing();
  return result;
}

}  // namespace ripstop
