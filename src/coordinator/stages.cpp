// A call whose model is split: who holds which stage, and what follows when nobody does.
//
// Members begin with the whole state. At their first boundary one of them decides the cuts, each is
// given a stage, and their parts are saved. Only then does anyone free what it does not hold. So
// when a stage has lost all its holders, there is a checkpoint to return to or nothing has changed.
#include <algorithm>

#include <fmt/format.h>

#include "coordinator/coordinator.h"
#include "coordinator/pipeline_round.h"

namespace ripstop {
namespace {

Event split_event(const Split& split) {
  json::array stages;
  for (const StageSummary& stage : split.stages) {
    stages.emplace_back(json::object{{"first_layer", stage.first_layer},
                                     {"last_layer", stage.last_layer},
                                     {"layers", stage.layers},
                                     {"parameters", stage.parameters},
                                     {"time_s", stage.time_s},
                                     {"memory_bytes", stage.memory_bytes}});
  }
  return {"split", {{"stages", std::move(stages)}}};
}

template <class Counts>
std::uint32_t emptiest(const Counts& counts) {
  return static_cast<std::uint32_t>(std::ranges::min_element(counts) - counts.begin());
}

}  // namespace

bool Coordinator::accept_stages(WorkerId worker, const Enter& entry) {
  if (entry.call != ledger_.current()) return true;
  // Later on, too few workers only pause the job.
  if (!stages_ && !logged_split_ && !settings_.network.wanted() &&
      entry.stages > roster_.target()) {
    fail(fmt::format(
        "stages={0} needs a worker for each stage, and this job has {1}.\nStart it with `ripstop "
        "run -n {0}` or fit(workers={0}), or use fewer stages.",
        entry.stages, roster_.target()));
    return false;
  }
  if (!stages_) stages_ = entry.stages;
  if (entry.stages == *stages_) return true;
  disagree(worker,
           fmt::format("it runs with stages={0} and this script asks for {1}.\nUse stages={0}",
                       *stages_, entry.stages));
  return false;
}

bool Coordinator::enough_for_stages(std::size_t workers) {
  if (workers >= stages()) return true;
  if (!roster_.in(Phase::kStarting).empty()) return false;
  if (!settings_.network.wanted() && roster_.target() >= stages()) {
    fail(last_trouble_);  // Its workers are no longer replaced.
  } else if (!std::exchange(paused_, true)) {
    log_pause(workers);
  }
  return false;
}

std::vector<std::uint32_t> Coordinator::holders(bool staying_only) const {
  std::vector<std::uint32_t> counts(stages());
  for (const auto& [worker, seat] : roster_.seats()) {
    if (seat.phase != Phase::kMember || (is_split() && !seat.stage)) continue;
    if (!staying_only || seat.leaving.empty()) ++counts.at(seat.stage.value_or(0));
  }
  return counts;
}

bool Coordinator::can_hold_every_stage(const std::vector<WorkerId>& members) const {
  const auto is_whole = [this](WorkerId worker) { return !roster_.seats().at(worker).stage; };
  return std::ranges::count(holders(false), 0U) <= std::ranges::count_if(members, is_whole);
}

void Coordinator::disband() {
  const std::vector<WorkerId> members = roster_.members();
  for (const WorkerId worker : members) roster_.send_back(worker);
  effects_.emplace_back(Send{members, Detach{}});
  // Without a checkpoint they are still where the call began.
  const bool was_handed_off = std::exchange(handed_off_, handed_off_ || !ledger_.open()->file);
  roll_back();
  handed_off_ = was_handed_off;
}

void Coordinator::handle(const Divided& divided) {
  barrier_.surveyor.reset();
  split_ = divided.split;
  if (std::exchange(logged_split_, split_) != split_) effects_.emplace_back(split_event(*split_));
}

bool Coordinator::assign_stages(const Cursor& cursor, const std::vector<WorkerId>& members) {
  if (!split_) {
    barrier_.surveyor = members.front();
    send(members.front(), Divide{});
    return false;
  }
  // Neighbours in rank share a host, and so make up one replica.
  std::vector<std::uint32_t> counts = holders(false);
  bool settled = true;
  for (const WorkerId worker : members) {
    if (roster_.at(worker).stage) continue;
    const std::uint32_t stage = emptiest(counts);
    ++counts[stage];
    admit(worker, cursor, {}, stage);
    settled = false;
  }
  return settled;
}

std::map<WorkerId, std::uint32_t> Coordinator::places_for(
    const std::vector<WorkerId>& joiners) const {
  std::map<WorkerId, std::uint32_t> places;
  std::vector<std::uint32_t> counts = holders(true);
  for (const WorkerId worker : joiners) ++counts[places[worker] = emptiest(counts)];
  const std::uint32_t most = std::ranges::max(counts);
  if (!places.empty() || most < std::ranges::min(counts) + 2) return places;
  WorkerId newest = 0;
  for (const auto& [worker, seat] : roster_.seats()) {
    const bool stays = seat.phase == Phase::kMember && seat.leaving.empty();
    if (stays && counts[seat.stage.value()] == most) newest = worker;
  }
  return {{newest, emptiest(counts)}};
}

void Coordinator::begin_pipeline_round(const std::vector<WorkerId>& members) {
  std::vector<Holders> by_stage(stages());
  for (const WorkerId worker : members) {
    const Seat& seat = roster_.at(worker);
    Holders& holders = by_stage.at(seat.stage.value());
    holders.request = seat.request.value();
    holders.members.push_back({worker, seat.host, seat.offer});
  }
  // When stages confer, they have yet to read the step's sums.
  release_barrier(pass_.purpose != Purpose::kConfer);
  round_ = std::make_unique<PipelineRound>(std::move(by_stage), tickets_, effects_);
}

void Coordinator::restart_pass() {
  round_.reset();
  tickets_.groups.clear();
  const std::vector<WorkerId> members = roster_.members();
  yet_to_arrive_ = members.size();
  effects_.emplace_back(Send{members, Restart{}});
}

}  // namespace ripstop
