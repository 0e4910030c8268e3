#include "launch/elastic_supervisor.h"

#include <algorithm>
#include <csignal>
#include <tuple>
#include <utility>

#include <fmt/format.h>

namespace ripstop::launch {
namespace {

bool is_member(const Seat& seat) {
  return seat.phase == Phase::kMember;
}

bool stays(const Seat& seat) {
  return seat.leaving.empty();
}

bool has_state(const Seat& seat) {
  return seat.joined;
}

bool keeps_state(const Seat& seat) {
  return stays(seat) && has_state(seat);
}

}  // namespace

std::string ElasticSupervisor::admit(LinkId link, const Enlist& node) {
  roster_.hosts()[link] = {.name = node.name};
  return {};
}

void ElasticSupervisor::finished(WorkerId worker) {
  if (!roster_.has(worker)) return;
  if (generations_ == 0) rendezvous_.close("a worker has exited, so the ranks cannot meet.");
  finishing_ |= generations_ == 0 || is_member(roster_.at(worker));
  roster_.retire(worker);
  forget(worker);
}

void ElasticSupervisor::failed(WorkerId worker, const Failure& failure) {
  if (!roster_.has(worker)) return;
  const bool is_news = failure.traceback.empty() || tracebacks_.insert(failure.traceback).second;
  say(is_news || policy_.verbose ? failure.report() : failure.summary + " in the same way.");
  const Seat seat = roster_.at(worker);
  // A host that vanishes closes no connection, so the other members may not know.
  if (is_member(seat) && failure.kind == Failure::Kind::kKilled) {
    rendezvous_.tell_seated(Alarm{failure.summary + "."});
  }
  if (is_member(seat) || generations_ == 0) unrecovered_ = unrecovered_.value_or(failure.status);
  if (failure.kind != Failure::Kind::kOwn && !seat.joined) {
    roster_.count_false_start(worker, failure.kind == Failure::Kind::kKilled);
  } else if (failure.kind != Failure::Kind::kKilled) {
    roster_.retire(worker);  // Its replacement would most likely do the same.
  }
  forget(worker);
}

void ElasticSupervisor::synced(WorkerId worker) {
  if (!roster_.has(worker) || concluded()) return;
  roster_.join(worker);
  had_state_ = true;
}

void ElasticSupervisor::forget(WorkerId worker) {
  roster_.erase(worker);
  slots_.erase(worker);
  rendezvous_.remove(worker);
}

void ElasticSupervisor::review(Millis elapsed) {
  evict(elapsed);
  allot();
  if (begun_ && !finishing_) staff();
  effects_.clear();  // The roster's events are for a run folder, and this job has none.
  send_away();
  if (finishing_ && roster_.seats().empty()) return conclude(unrecovered_.value_or(0));

  std::vector<WorkerId> waiting;
  std::size_t ready = 0;
  bool training = false;
  bool outdated = false;
  for (const auto& [worker, seat] : roster_.seats()) {
    const bool waits = rendezvous_.waits(worker);
    if (waits) waiting.push_back(worker);
    ready += waits && stays(seat) ? 1 : 0;
    training |= is_member(seat) && !waits;
    outdated |= is_member(seat) ? !stays(seat) && count(keeps_state) > 0 : waits;
  }
  if (training) {
    if (outdated && !std::exchange(announced_, true)) rendezvous_.tell_seated(Changed{});
    return;
  }
  // Only now has every member's Synced come.
  if (had_state_ && count(has_state) == 0) {
    return fail("no worker that has the state is left.", unrecovered_.value_or(1));
  }
  if (unrecovered_ && roster_.seats().empty()) return fail("no worker is left.", *unrecovered_);
  // The first generation waits for all who were started, so that it has the size that was asked.
  const bool complete = generations_ > 0 || waiting.size() == roster_.seats().size();
  if (ready >= policy_.min_workers && complete) return seat(std::move(waiting));
  if (!finishing_ || generations_ > 0) await_workers(ready, elapsed);
}

void ElasticSupervisor::evict(Millis elapsed) {
  const bool members_meet = std::ranges::any_of(roster_.seats(), [this](const auto& item) {
    return is_member(item.second) && rendezvous_.waits(item.first);
  });
  lagging_for_ = members_meet ? lagging_for_ + elapsed : Millis{0};
  for (const auto& [worker, process] : processes_) {
    if (!roster_.has(worker)) continue;
    const bool silent = rendezvous_.silence_of(worker) > policy_.evict_after;
    const bool lags = is_member(roster_.at(worker)) && !rendezvous_.waits(worker) &&
                      lagging_for_ > policy_.start_timeout;
    if (!silent && !lags) continue;
    const std::string summary =
        fmt::format("{} {}, and is killed", name_of(worker),
                    silent ? "has fallen silent" : "does not come to meet the others");
    stop(worker, SIGKILL, {});
    failed(worker, {Failure::Kind::kKilled, summary});
  }
}

void ElasticSupervisor::allot() {
  std::uint32_t room = policy_.max_workers;
  for (const auto& [link, node] : nodes_) {  // Oldest first.
    const std::uint32_t slots = policy_.discovers ? offered_[node.name] : node.slots;
    const std::uint32_t target = std::min(slots, room);
    const Quota& quota = roster_.hosts().at(link);
    if (target != quota.target) roster_.set_target(link, target);
    room -= target - std::min(target, quota.retired);
  }
  begun_ |= roster_.target() >= policy_.first_workers;
}

void ElasticSupervisor::staff() {
  const std::vector<WorkerId> spawned = roster_.staff();
  if (spawned.empty()) return;
  for (const WorkerId worker : spawned) take_slot(worker);
  // Their ranks hold only until the next generation gives them others.
  std::vector<WorkerId> workers;
  for (const auto& [worker, seat] : roster_.seats()) workers.push_back(worker);
  for (const Place& place : rank(workers)) {
    const WorkerId worker = workers[place.rank];
    if (std::ranges::count(spawned, worker) == 0) continue;
    const Node& first = nodes_.at(roster_.at(workers.front()).host);
    start(roster_.at(worker).host, {.worker = worker,
                                    .place = place,
                                    .elastic = true,
                                    .master_ip = first.ip,
                                    .master_port = first.master_port});
  }
}

void ElasticSupervisor::take_slot(WorkerId worker) {
  std::set<std::uint32_t> taken;
  for (const WorkerId other : roster_.on(roster_.at(worker).host)) {
    if (slots_.contains(other)) taken.insert(slots_.at(other));
  }
  std::uint32_t& slot = slots_[worker];
  while (taken.contains(slot)) ++slot;
}

void ElasticSupervisor::send_away() {
  const bool state_is_safe = count(keeps_state) > 0;
  std::vector<WorkerId> leavers;
  for (const auto& [worker, seat] : roster_.seats()) {
    // The last who have the state stay until they have handed it over.
    const bool may_go = rendezvous_.waits(worker) && (state_is_safe || !has_state(seat));
    const bool too_late = finishing_ && generations_ > 0;
    if (is_member(seat) ? !stays(seat) && may_go : !stays(seat) || too_late) {
      leavers.push_back(worker);
    }
  }
  for (const WorkerId worker : leavers) {
    const bool listens = rendezvous_.waits(worker);
    if (listens) rendezvous_.answer(worker, Unwanted{});
    stop(worker, listens ? 0 : SIGTERM, policy_.grace);
    forget(worker);
  }
}

void ElasticSupervisor::await_workers(std::size_t present, Millis elapsed) {
  const std::uint32_t needed = begun_ ? policy_.min_workers : policy_.first_workers;
  const bool on_their_way = count(stays) >= needed || (!begun_ && !policy_.discovers);
  if (!on_their_way && (finishing_ || !policy_.discovers)) {
    return fail(fmt::format("the job needs {} workers, but has only {} left. See --min-np.", needed,
                            count(stays)),
                unrecovered_.value_or(1));
  }
  if (!pause_ || pause_->on_their_way != on_their_way) {
    pause_ = {.on_their_way = on_their_way};
    if (!on_their_way && begun_) {
      say(fmt::format("waiting for more slots: the job has {} of the {} workers that it needs.",
                      count(stays), needed));
    }
  }
  const Millis limit = on_their_way ? policy_.start_timeout : policy_.elastic_timeout;
  pause_->length += elapsed;
  if (pause_->length <= limit) return;
  fail(fmt::format("only {} of {} workers are there after {:g} s. See --{}-timeout.",
                   begun_ ? present : roster_.target(), std::max<std::size_t>(needed, count(stays)),
                   std::chrono::duration<double>(limit).count(),
                   on_their_way ? "start" : "elastic"));
}

void ElasticSupervisor::seat(std::vector<WorkerId> workers) {
  if (policy_.reset_limit && generations_ > *policy_.reset_limit) {
    return fail(fmt::format("the workers have changed more often than --reset-limit {} allows.",
                            *policy_.reset_limit));
  }
  const std::vector<Place> places = rank(workers);
  for (const Place& place : places) {
    const WorkerId worker = workers[place.rank];
    roster_.at(worker).phase = Phase::kMember;
    processes_.at(worker).rank = place.rank;
    hooks_.send(roster_.at(worker).host, Rerank{worker, place.rank});
  }
  rendezvous_.seat(workers, places);
  if (generations_++ > 0) {
    say(fmt::format("going on with {} worker{}.", workers.size(), workers.size() == 1 ? "" : "s"));
  }
  announced_ = false;
  unrecovered_.reset();
  pause_.reset();
  lagging_for_ = {};
}

/// Sorts the workers by host, such that rank 0 has the state if any has.
std::vector<Place> ElasticSupervisor::rank(std::vector<WorkerId>& workers) {
  std::set<HostId> with_state;
  for (const WorkerId worker : workers) {
    if (has_state(roster_.at(worker))) with_state.insert(roster_.at(worker).host);
  }
  std::ranges::sort(workers, {}, [&](WorkerId worker) {
    const Seat& seat = roster_.at(worker);
    const std::uint32_t index = nodes_.at(seat.host).index.value_or(0);
    return std::tuple(!with_state.contains(seat.host), index, seat.host, !has_state(seat), worker);
  });
  std::vector<std::string> hosts;
  std::vector<std::uint32_t> slots;
  for (const WorkerId worker : workers) {
    hosts.push_back(std::to_string(roster_.at(worker).host));
    slots.push_back(slots_.at(worker));
  }
  return places_on(hosts, slots);
}

std::size_t ElasticSupervisor::count(bool (*matches)(const Seat&)) const {
  return static_cast<std::size_t>(std::ranges::count_if(
      roster_.seats(), [matches](const auto& item) { return matches(item.second); }));
}

}  // namespace ripstop::launch
