// Hosts that come and go, or cannot reach each other.
#include <algorithm>

#include <fmt/format.h>

#include "coordinator/coordinator.h"

namespace ripstop {

void Coordinator::seat_host(const HostEntry& host) {
  roster_.hosts()[host.id] = {.name = host.name,
                              .target = host.workers,
                              .seniority = ++hosts_seen_,
                              .elapsed = host.remote ? std::optional(Millis(0)) : std::nullopt};
  roster_.reserve(host.last_worker);
  const Ticket ticket = ++tickets_.last;
  for (const Survivor& survivor : host.survivors) {
    if (survivor.monitor && !roster_.in(Phase::kMonitor).empty()) {
      effects_.emplace_back(Kill{survivor.worker, true});
      continue;
    }
    Seat& seat = roster_.adopt(host.id, survivor.worker);
    seat.pid = survivor.pid;
    seat.recall = ticket;
    seat.awaited = survivor.has_state;
    if (survivor.monitor) seat.phase = Phase::kMonitor;
    if (survivor.leaving) seat.leaving = "signal";
    resuming_ &= !survivor.has_state;
    send(survivor.worker, Recall{ticket});
  }
}

void Coordinator::add_host(const HostEntry& host) {
  if (concluded_) return;
  seat_host(host);
  advance();
}

void Coordinator::tick(HostId host, Millis elapsed) {
  // Reports that a stalled network delivers all at once are not all held against the workers.
  constexpr Millis kMost{200};
  const auto found = roster_.hosts().find(host);
  if (found == roster_.hosts().end()) return;
  found->second.elapsed = std::min(found->second.elapsed.value_or(Millis(0)) + elapsed, kMost);
}

void Coordinator::scale(HostId host, std::uint32_t workers) {
  if (roster_.hosts().contains(host) && !roster_.hosts().at(host).leaving) {
    roster_.set_target(host, workers);
  }
  advance();
}

void Coordinator::retire_host(HostId host, std::string cause) {
  if (concluded_ || !roster_.hosts().contains(host)) return;
  const auto stays = [host](const auto& item) {
    return item.first != host && !item.second.leaving;
  };
  if (std::ranges::none_of(roster_.hosts(), stays)) {
    stop(std::move(cause));
    return;
  }
  roster_.hosts().at(host).leaving = true;
  roster_.set_target(host, 0);
  advance();
}

void Coordinator::lose_host(HostId host, const std::string& message) {
  if (concluded_ || !roster_.hosts().contains(host)) return;
  remove_host(host, message);
  advance();
}

void Coordinator::remove_host(HostId host, const std::string& message) {
  const std::vector<WorkerId> workers = roster_.on(host);
  for (const WorkerId worker : workers) {
    const Phase phase = roster_.at(worker).phase;
    monitor_waits_ &= phase != Phase::kMonitor;
    if (phase != Phase::kMonitor && phase != Phase::kExiting) {
      roster_.log_departure(worker, "host", message);
    }
  }
  // They may come back at this barrier, and have dropped the snapshot that they would be given.
  for (auto& [stage, part] : barrier_.parts) {
    if (part.state && std::ranges::count(workers, part.state->owner) != 0) part.state.reset();
  }
  remove(workers);
  roster_.hosts().erase(host);
}

void Coordinator::release_idle_hosts() {
  auto& hosts = roster_.hosts();
  const auto leaves = [](const auto& item) { return item.second.leaving; };
  if (std::ranges::all_of(hosts, leaves)) stop("every host was asked to leave");
  const auto is_done = [](const auto& item) {
    const Quota& host = item.second;
    return host.leaving || (host.retired > 0 && host.retired >= host.target);
  };
  if (stopping_ || saves_running_ > 0 || std::ranges::none_of(hosts, is_done)) return;

  std::set<HostId> busy;
  for (const auto& [worker, seat] : roster_.seats()) {
    if (seat.phase != Phase::kMonitor) busy.insert(seat.host);
  }
  std::vector<Release> releases;
  for (const auto& item : hosts) {
    const auto& [id, host] = item;
    if (busy.empty() || busy.contains(id) || !is_done(item)) continue;
    releases.push_back({id, host.leaving ? Outcome{Outcome::Kind::kStopped,
                                                   "this host has left the job, which goes on"}
                                         : Outcome{Outcome::Kind::kFailed, host.trouble}});
  }
  for (Release& release : releases) {
    remove_host(release.host, {});
    effects_.emplace_back(std::move(release));
  }
}

void Coordinator::handle(WorkerId worker, const ExchangeFailed& failure) {
  std::vector<WorkerId> ranks;
  for (const auto& [group, assembly] : tickets_.groups) {
    if (assembly.party == failure.party) ranks = assembly.ranks;
  }
  if (!round_ || round_->retry(failure)) return;
  // The job has worked without the newest of the hosts concerned.
  const bool blames = failure.rank && *failure.rank < ranks.size();
  std::vector<WorkerId> suspects = blames ? std::vector{worker, ranks[*failure.rank]} : ranks;
  std::ranges::sort(suspects, {}, [this](WorkerId id) { return roster_.host_of(id).seniority; });
  const HostId host = roster_.at(suspects.back()).host;
  const std::string message = fmt::format(
      "workers on {} and {} cannot exchange their {}: {}\nLet the hosts reach each other on any "
      "TCP port, and check --interface.",
      roster_.host_of(suspects.front()).name, roster_.host_of(suspects.back()).name,
      is_split() ? "tensors" : "sums", failure.reason);
  if (host == roster_.at(suspects.front()).host) {
    fail(message);
    return;
  }
  last_trouble_ = message;
  remove_host(host, "was sent away with its host: " + message);
  effects_.emplace_back(Release{host, {Outcome::Kind::kFailed, message}});
}

}  // namespace ripstop
