// Pipeline schedules, as plain data.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "plan/placement.h"
#include "ripstop/pipeline.h"

namespace ripstop {

struct Action {
  bool backward = false;
  std::uint32_t engine = 0;

  bool operator==(const Action&) const = default;
};

/// What one worker does in a pass, in order.
struct Lane {
  std::uint32_t stage = 0;
  std::vector<Action> actions;
};

/// The most micro-batches whose activations that stage holds at once, if it has `engines`.
std::uint32_t most_in_flight(Schedule schedule, std::uint32_t stage, std::uint32_t stages,
                             std::uint32_t engines);

/// Each direction takes the engines in order, which the tree sum and the channels rely on.
///
/// Stages may share out their engines differently, and still no worker waits for ever. Give
/// forward e the time e, and backward e the time e + most_in_flight - 1/2. Each lane is in order of
/// that time, and no action has an earlier time than one that it waits for.
Lane lane_for(Schedule schedule, std::uint32_t stage, std::uint32_t stages, EngineRange engines);

struct Rehearsal {
  std::string fault;                 ///< Empty if all is well.
  std::vector<std::uint32_t> peaks;  ///< By lane, of the micro-batches in flight.
  std::uint64_t length = 0;          ///< If a forward pass takes 1 and a backward pass 2.
};

/// Plays the lanes through, with sends that never wait. Finds deadlocks, and actions that are
/// missing or repeated.
Rehearsal rehearse(std::span<const Lane> lanes, std::uint32_t stages, std::uint32_t engines);

}  // namespace ripstop
