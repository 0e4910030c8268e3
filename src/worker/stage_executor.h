#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "plan/schedule.h"
#include "worker/stage_channels.h"

namespace ripstop {

/// Takes one worker through its lane of a pass, and moves its inputs and outputs. Methods throw
/// Interruption if the pass must begin again.
class StageExecutor {
 public:
  struct Turn {
    Action action;
    bool first = false;
    Snapshot received;
  };

  explicit StageExecutor(Session& session) : channels_(session) {}

  void begin(Route route, Schedule schedule);
  /// Waits for the next action's input. None means that the lane has ended.
  std::optional<Turn> next();
  /// Sends that action's output to the stage that needs it, if there is one.
  void hand_on(const Snapshot& output);
  /// Up to `count` engines whose forward pass is still to come.
  [[nodiscard]] std::vector<std::uint32_t> queued(std::size_t count) const;

  /// In place of a lane: gives each other stage its message, and returns theirs.
  std::vector<Received> confer(Route route, std::span<const Snapshot> messages);

 private:
  /// Who takes the engine at the stage that is `offset` from this one, if there is such a stage.
  [[nodiscard]] std::optional<std::uint32_t> rank_for(std::uint32_t engine, int offset) const;

  StageChannels channels_;
  std::vector<Action> actions_;
  std::size_t next_ = 0;
  bool acting_ = false;
  Received input_;
};

}  // namespace ripstop
