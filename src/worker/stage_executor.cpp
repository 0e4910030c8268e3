#include "worker/stage_executor.h"

#include <algorithm>
#include <utility>

#include "ripstop/errors.h"

namespace ripstop {

void StageExecutor::begin(Route route, Schedule schedule) {
  const std::uint32_t stages = route.legs.back().stage + 1;
  std::vector<Lane> lanes;
  lanes.reserve(route.legs.size());
  for (const Leg& leg : route.legs) {
    lanes.push_back(lane_for(schedule, leg.stage, stages, leg.engines));
  }
  const Rehearsal rehearsal = rehearse(lanes, stages, route.legs.back().engines.end);
  if (!rehearsal.fault.empty()) throw Error("the schedule is unsound: " + rehearsal.fault);
  next_ = 0;
  acting_ = false;
  actions_.clear();
  channels_.open(std::move(route));
  actions_ = lane_for(schedule, channels_.own().stage, stages, channels_.own().engines).actions;
}

std::optional<std::uint32_t> StageExecutor::rank_for(std::uint32_t engine, int offset) const {
  const std::vector<Leg>& legs = channels_.route().legs;
  const auto found = std::ranges::find_if(legs, [&](const Leg& leg) {
    return leg.stage == channels_.own().stage + offset && engine < leg.engines.end;
  });
  if (found == legs.end()) return std::nullopt;
  return static_cast<std::uint32_t>(found - legs.begin());
}

std::optional<StageExecutor::Turn> StageExecutor::next() {
  if (acting_) throw UsageError("the previous task has not been handed on");
  input_ = {};
  channels_.attend();
  if (next_ == actions_.size()) {
    channels_.close();
    return std::nullopt;
  }
  const Action action = actions_[next_];
  if (const auto source = rank_for(action.engine, action.backward ? 1 : -1)) {
    input_ = channels_.receive(*source);
  }
  acting_ = true;
  return Turn{action, next_++ == 0, input_.message};
}

void StageExecutor::hand_on(const Snapshot& output) {
  if (!std::exchange(acting_, false)) throw UsageError("there is no task to hand on");
  const Action action = actions_[next_ - 1];
  if (const auto target = rank_for(action.engine, action.backward ? -1 : 1)) {
    channels_.send(*target, output);
  }
}

std::vector<std::uint32_t> StageExecutor::queued(std::size_t count) const {
  std::vector<std::uint32_t> engines;
  for (std::size_t i = next_; i < actions_.size() && engines.size() < count; ++i) {
    if (!actions_[i].backward) engines.push_back(actions_[i].engine);
  }
  return engines;
}

std::vector<Received> StageExecutor::confer(Route route, std::span<const Snapshot> messages) {
  channels_.open(std::move(route));
  const std::vector<Leg>& legs = channels_.route().legs;
  const Leg& own = channels_.own();
  std::vector<std::vector<std::uint32_t>> ranks(messages.size());  // By stage.
  std::size_t own_turn = 0;
  for (std::uint32_t rank = 0; rank < legs.size(); ++rank) {
    if (legs[rank].worker == own.worker) own_turn = ranks[own.stage].size();
    ranks.at(legs[rank].stage).push_back(rank);
  }
  // The holders of a stage all have the same to say, and take turns in serving another's.
  for (std::uint32_t stage = 0; stage < ranks.size(); ++stage) {
    if (stage == own.stage) continue;
    for (std::size_t turn = own_turn; turn < ranks[stage].size(); turn += ranks[own.stage].size()) {
      channels_.send(ranks[stage][turn], messages[stage]);
    }
  }
  std::vector<Received> answers(ranks.size());
  for (std::uint32_t stage = 0; stage < ranks.size(); ++stage) {
    if (stage == own.stage) continue;
    answers[stage] = channels_.receive(ranks[stage][own_turn % ranks[stage].size()]);
  }
  channels_.close();
  return answers;
}

}  // namespace ripstop
