// The faults of a run that come from outside its processes.
#include <algorithm>

#include "simulation_host.h"
#include "simulation_process.h"

namespace ripstop::simulation {

using namespace std::chrono_literals;

bool Run::fault_due(std::uint32_t likelihood) {
  // The worst faults come during the recovery from another.
  if (++points_since_fault_ < 30) likelihood *= 3;
  if (world_.faults_left == 0 || dice_.between(1, world_.points_per_fault) > likelihood) {
    return false;
  }
  --world_.faults_left;
  points_since_fault_ = 0;
  last_fault_at_ = scheduler_.now();
  return true;
}

void Run::count(const std::string& fault) {
  world_.note(std::to_string(scheduler_.now().count()) + " ms: fault: " + fault);
  ++world_.tally["fault: " + fault];
}

std::vector<Host*> Run::linked_hosts() const {
  std::vector<Host*> linked;
  for (const auto& [id, host] : hosts_) {
    if (host->linked) linked.push_back(host.get());
  }
  return linked;
}

void Run::disturb() {
  std::vector<Process*> living;
  for (const auto& [id, host] : hosts_) {
    for (const auto& [worker, process] : host->processes) {
      if (process->alive()) living.push_back(process.get());
    }
  }
  const std::vector<Host*> linked = linked_hosts();
  if (living.empty() || linked.empty()) return;
  Process& anyone = *living[dice_.roll() % living.size()];
  Host& host = *linked[dice_.roll() % linked.size()];
  const auto leader = world_.checker.leader();
  const auto scale = [&] {
    coordinator_->scale(host.id, host.workers = dice_.between(fewest_workers(), 7));
  };
  std::vector<std::pair<std::string, std::function<void()>>> faults{
      {"kill", [&] { anyone.kill(); }},
      {"kill the leader", [&] { (leader ? process(*leader) : anyone).kill(); }},
      {"kill all", [&] { std::ranges::for_each(living, &Process::kill); }},
      {"freeze", [&] { anyone.freeze(); }},
      {"freeze all", [&] { std::ranges::for_each(living, &Process::freeze); }},
      {"leave", [&] { anyone.ask_to_leave(); }},
      {"all leave", [&] { std::ranges::for_each(living, &Process::ask_to_leave); }},
      {"scale", scale},
      {"scale", scale},
      {"stop", [&] { coordinator_->stop("asked to"); }},
      {"power cut", [&] { powered_ = false; }},
  };
  if (world_.networked && !dice_.one_in(3)) {
    const auto retire = [&] {
      host.leaving = true;
      coordinator_->retire_host(host.id, "asked to");
    };
    faults = {{"kill a host", [&] { lose(host, true); }},
              {"cut a host off", [&] { lose(host, false); }},
              {"cut a host off", [&] { lose(host, false); }},
              {"retire a host", retire},
              {"add a host", [&] { admit(add_host()); }},
              {"resign", [&] { elect(); }}};
  }
  const auto& [name, inflict] = faults[dice_.roll() % faults.size()];
  count(name);
  inflict();
}

void Run::lose(Host& host, bool dies) {
  if (dies) {
    host.die();
  } else {
    host.disconnect();
  }
  if (host.id == chair_) elect();
  scheduler_.after(dice_.up_to(dice_.among({5ms, 600ms})), [this, &host, term = term_] {
    if (term == term_) coordinator_->lose_host(host.id, "was lost with its host");
    scheduler_.after(dice_.up_to(dice_.among({5ms, 100ms, 2000ms})),
                     [this, &host] { admit(host); });
  });
}

void Run::admit(Host& host) {
  if (!host.alive || host.linked) return;
  coordinator_->lose_host(host.id, "has connected anew");
  coordinator_->add_host(entry_of(host));
}

void Run::elect() {
  std::vector<Host*> voters = linked_hosts();
  if (voters.empty()) {
    powered_ = false;
    return;
  }
  std::ranges::for_each(voters, &Host::disconnect);
  const auto best =
      std::ranges::max_element(voters, {}, [](const Host* host) { return host->known->changes; });
  chair_ = (*best)->id;
  known_ = *(*best)->known;
  uploads_.clear();
  world_.checker.take_over(known_.ledger, known_.last_step);
  ++world_.tally["takeover"];
  std::vector<HostEntry> entries;
  entries.reserve(voters.size());
  for (Host* host : voters) entries.push_back(entry_of(*host));
  coordinator_.emplace(settings_, known_.ledger, entries, Succession{++term_, known_.next_step});
}

}  // namespace ripstop::simulation
