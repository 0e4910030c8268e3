#include "coordinator/roster.h"

#include <algorithm>

namespace ripstop {

std::vector<WorkerId> Roster::in(Phase phase) const {
  std::vector<std::pair<HostId, WorkerId>> ranked;
  if (phase == Phase::kMember) ranked.reserve(seats_.size());
  for (const auto& [id, seat] : seats_) {
    if (seat.phase == phase) ranked.emplace_back(seat.host, id);
  }
  if (!std::ranges::is_sorted(ranked)) std::ranges::sort(ranked);
  std::vector<WorkerId> workers;
  workers.reserve(ranked.size());
  for (const auto& [host, id] : ranked) workers.push_back(id);
  return workers;
}

std::vector<WorkerId> Roster::on(HostId host) const {
  std::vector<WorkerId> workers;
  for (const auto& [id, seat] : seats_) {
    if (seat.host == host) workers.push_back(id);
  }
  return workers;
}

std::uint32_t Roster::target() const {
  std::uint32_t workers = 0;
  for (const auto& [id, host] : hosts_) workers += host.target;
  return workers;
}

std::uint64_t Roster::joined_count() const {
  return static_cast<std::uint64_t>(
      std::ranges::count_if(seats_, [](const auto& item) { return item.second.joined; }));
}

void Roster::set_target(HostId host, std::uint32_t workers) {
  Quota& quota = hosts_.at(host);
  quota.target = workers;
  quota.retired = quota.finished = quota.failed_starts = quota.killed_starts = 0;
}

std::vector<WorkerId> Roster::staff() {
  std::map<HostId, std::vector<Seat*>> by_host;
  for (auto& [id, seat] : seats_) {
    const bool works = seat.phase != Phase::kExiting && seat.phase != Phase::kMonitor;
    if (works && seat.leaving.empty()) by_host[seat.host].push_back(&seat);
  }
  std::vector<WorkerId> spawned;
  std::optional<HostId> has_room;
  bool anyone_works = false;
  for (const auto& [id, host] : hosts_) {
    std::vector<Seat*>& staying = by_host[id];
    if (staying.size() > host.target) std::ranges::stable_partition(staying, &Seat::joined);
    for (std::size_t i = host.target; i < staying.size(); ++i) {
      staying[i]->leaving = host.leaving ? "signal" : "scale";
    }
    const std::uint32_t seats = host.target - std::min(host.retired, host.target);
    const std::uint32_t wanted = seats - std::min(host.finished, seats);
    for (std::size_t i = staying.size(); i < wanted; ++i) {
      spawned.push_back(spawn(id, Phase::kStarting));
    }
    if (seats > 0) has_room = id;
    anyone_works |= wanted > 0 || (seats > 0 && !staying.empty());
  }
  if (has_room && !anyone_works) spawned.push_back(spawn(*has_room, Phase::kStarting));
  return spawned;
}

WorkerId Roster::spawn(HostId host, Phase phase) {
  adopt(host, last_id_ + 1).phase = phase;
  effects_.emplace_back(Spawn{last_id_, host});
  return last_id_;
}

Seat& Roster::adopt(HostId host, WorkerId worker) {
  reserve(worker);
  index_[worker] = &seats_[worker];
  return at(worker) = {.host = host};
}

void Roster::erase(WorkerId worker) {
  index_.erase(worker);
  seats_.erase(worker);
}

void Roster::join(WorkerId worker) {
  Seat& seat = at(worker);
  if (std::exchange(seat.joined, true)) return;
  Quota& host = host_of(worker);
  host.failed_starts = host.killed_starts = 0;
  effects_.emplace_back(Event{"join",
                              {{"worker", worker},
                               {"host", host.name},
                               {"pid", seat.pid},
                               {"workers", joined_count()},
                               {"generation", ++generation_}}});
}

void Roster::send_back(WorkerId worker) {
  Seat& seat = at(worker);
  seat.phase = Phase::kStarting;
  seat.joined = false;
  seat.request.reset();
  seat.stage.reset();
  if (leader_ != worker) return;
  leader_.reset();
  effects_.emplace_back(Send{{worker}, Lead{false}});
}

void Roster::log_departure(WorkerId worker, std::string_view cause, const std::string& message,
                           const std::string& details) {
  Seat& seat = at(worker);
  if (std::exchange(seat.joined, false)) ++generation_;
  if (leader_ == worker) leader_.reset();
  json::object fields{{"worker", worker},          {"host", host_of(worker).name},
                      {"pid", seat.pid},           {"cause", cause},
                      {"workers", joined_count()}, {"generation", generation_}};
  if (!message.empty()) fields["message"] = message;
  if (!details.empty()) fields["traceback"] = details;
  effects_.emplace_back(Event{"leave", std::move(fields)});
}

void Roster::count_false_start(WorkerId worker, bool by_signal) {
  // Each worker gets a second try after an error. Signals mostly come from outside, and say less
  // about the script.
  Quota& host = host_of(worker);
  const bool hopeless =
      by_signal ? ++host.killed_starts > (2 * host.target) + 8 : ++host.failed_starts > host.target;
  if (!hopeless) return;
  retire(worker);
  if (joined_count() == 0) return;
  effects_.emplace_back(Event{"warning",
                              {{"message",
                                "new workers keep ending before they join, so the last one is not "
                                "replaced. Remove the cause, then use `ripstop scale`."}}});
}

void Roster::appoint(WorkerId worker) {
  if (leader_ == worker) return;
  // A worker whose process does not exist yet will learn its part from its Welcome.
  if (leader_ && at(*leader_).pid != 0) effects_.emplace_back(Send{{*leader_}, Lead{false}});
  leader_ = worker;
  if (at(worker).pid != 0) effects_.emplace_back(Send{{worker}, Lead{true}});
}

void Roster::elect() {
  if (leader_ && at(*leader_).joined) return;
  const auto oldest =
      std::ranges::find_if(seats_, [](const auto& item) { return item.second.joined; });
  if (oldest != seats_.end()) appoint(oldest->first);
}

}  // namespace ripstop
