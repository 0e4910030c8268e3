// The chair's hosts: who is admitted, who is dropped, and whether enough are left. chair_relay.cpp
// has the traffic between them and the coordinator.
#include "cluster/chair.h"

#include <algorithm>

#include <fmt/format.h>

#include "net/wire.h"

namespace ripstop {
namespace {

Event host_event(std::string name, const Card& card, const std::string& message = {}) {
  json::object fields{{"host", card.name}, {"address", card.address.text()}};
  if (!message.empty()) fields["message"] = message;
  return {std::move(name), std::move(fields)};
}

}  // namespace

Chair::Chair(EventLoop& loop, RunSettings settings, Archive& archive, HostId self, Hooks hooks)
    : loop_(loop),
      settings_(std::move(settings)),
      archive_(archive),
      self_(self),
      hooks_(std::move(hooks)) {}

void Chair::welcome(const Hello& hello, std::optional<Peer> peer) {
  const HostId host = hello.card.id;
  if (leads() && links_.contains(host)) drop(host, "has connected anew");
  if (over_) return;
  links_.erase(host);
  if (peer) relocate(peer->local_ip());
  Link& link = links_.emplace(host, Link{hello, std::move(peer)}).first->second;
  Card& card = link.hello.card;
  if (card.everywhere && card.address.is_loopback()) {
    card.address.ip = links_.at(self_).hello.card.address.ip;
  }
  if (link.peer) {
    link.peer->set_hooks({.receive =
                              [this, host](const std::string& message, Attachments attachments) {
                                receive(host, wire::decode<ToChair>(message),
                                        std::move(attachments));
                              },
                          .lost =
                              [this, host](const Peer::Loss& loss) {
                                links_.at(host).end = loss.reason;
                                // After what else has arrived, which may be more such news.
                                review_ = loop_.soon([this] { review(); });
                              }});
  }
  if (!coordinator_) return;
  if (const auto reason = objection(hello)) {
    part_with(host, Release{host, {Outcome::Kind::kFailed, *reason}});
    return;
  }
  seat(link);
  amend([&](Charter& charter) { charter.roll.hosts.push_back(card); });
  log(host_event("host_join", card));
  tell([entry = entry_of(link)](Coordinator& coordinator) { coordinator.add_host(entry); });
}

/// Hosts of this machine that listen everywhere learn their address from the first that calls.
void Chair::relocate(const std::string& ip) {
  const bool outward = !Address{ip}.is_loopback();
  const auto improve = [&](Card& card) {
    const bool better = card.address.is_wildcard() || (card.address.is_loopback() && outward);
    if (card.everywhere && better) card.address.ip = ip;
    return card.everywhere && better;
  };
  bool changed = false;
  for (auto& [host, link] : links_) changed |= improve(link.hello.card);
  if (changed && leads()) {
    amend([&](Charter& charter) { std::ranges::for_each(charter.roll.hosts, improve); });
  }
}

std::set<HostId> Chair::gathered() const {
  std::set<HostId> hosts;
  for (const auto& [host, link] : links_) {
    if (!link.end) hosts.insert(host);
  }
  return hosts;
}

void Chair::found(Replica replica, const std::vector<Event>& opening) {
  replica_ = std::move(replica);
  begin(opening);
}

void Chair::take_over(Replica replica, const std::set<HostId>& dead) {
  replica_ = std::move(replica);
  Charter& charter = replica_.charter;
  charter.takeovers.push_back(replica_.last_time);
  charter.earlier = charter.roll;
  for (const HostId host : dead) charter.earlier->remove(host);
  may_repeat_step_ = true;

  std::vector<Event> opening{host_event("takeover", links_.at(self_).hello.card)};
  opening.back().fields["step"] = replica_.next_step;
  for (const Card& card : charter.roll.hosts) {
    if (links_.contains(card.id)) continue;
    opening.push_back(
        host_event("host_leave", card, dead.contains(card.id) ? "is gone" : "is out of reach"));
  }
  std::map<WorkerId, Presence> lost = replica_.joined;
  for (const auto& [host, link] : links_) {
    for (const Survivor& survivor : link.hello.entry.survivors) lost.erase(survivor.worker);
  }
  std::size_t workers = replica_.joined.size();
  for (const auto& [worker, presence] : lost) {
    opening.push_back({"leave",
                       {{"worker", worker},
                        {"host", presence.host},
                        {"pid", presence.pid},
                        {"cause", "host"},
                        {"workers", --workers},
                        {"generation", ++replica_.generation},
                        {"message", "was lost with the coordinator"}}});
  }
  begin(opening);
}

void Chair::begin(const std::vector<Event>& opening) {
  Charter& charter = replica_.charter;
  std::vector<Card> before = std::exchange(charter.roll.hosts, {links_.at(self_).hello.card});
  charter.roll.chair = self_;
  for (const HostId host : gathered()) {
    const Hello& hello = links_.at(host).hello;
    if (host == self_) continue;
    if (const auto reason = objection(hello)) {
      part_with(host, Release{host, {Outcome::Kind::kFailed, *reason}});
    } else {
      charter.roll.hosts.push_back(hello.card);
    }
  }
  std::erase_if(links_, [](const auto& item) { return item.second.end.has_value(); });
  amended_at_ = ++replica_.changes;
  settings_.rules = charter.rules;

  std::vector<HostEntry> entries;
  for (const Card& card : charter.roll.hosts) entries.push_back(entry_of(links_.at(card.id)));
  coordinator_.emplace(settings_, replica_.ledger, entries,
                       Succession{charter.term(), replica_.next_step, replica_.generation});
  applying_ = true;  // The coordinator's first effects follow the opening.
  for (auto& [host, link] : links_) seat(link);
  for (const Event& event : opening) log(event);
  for (const Card& card : std::vector(charter.roll.hosts)) {
    const bool known = std::ranges::find(before, card.id, &Card::id) != before.end();
    if (!known && card.address.port != 0) log(host_event("host_join", card));
  }
  applying_ = false;
  tell([stopping = charter.stopping](Coordinator& coordinator) {
    if (stopping) coordinator.stop(*stopping);
  });
  confirm();
}

std::optional<std::string> Chair::objection(const Hello& hello) const {
  const Manifest& job = replica_.ledger;
  const auto refuse = [&](const std::string& reason) {
    return fmt::format("{} cannot join the job at {}: {}.", hello.card.label(),
                       links_.at(self_).hello.card.label(), reason);
  };
  const auto differs = [&](const char* option, std::uint64_t ours, std::uint64_t theirs) {
    return refuse(fmt::format("the job has {0} {1} and this host asks for {2}.\nLeave out {0}",
                              option, ours, theirs));
  };
  if (!hello.job.empty() && hello.job != job.id) {
    return refuse(
        "its --dir holds the checkpoints of another job.\nGive it a new --dir, or resume that job "
        "from this host with --listen");
  }
  if (hello.seed && hello.seed != job.seed) return differs("--seed", job.seed, *hello.seed);
  if (hello.threads && job.threads != 0 && hello.threads != job.threads) {
    return differs("--threads", job.threads, *hello.threads);
  }
  return std::nullopt;
}

void Chair::seat(Link& link) {
  const Hello& hello = link.hello;
  Admission admission{replica_};
  Attachments attachments;
  if (link.peer) {
    const std::optional<Manifest>& saved = replica_.saved;
    for (const CheckpointNumber file : saved ? saved->files() : std::set<CheckpointNumber>{}) {
      if (hello.saved && hello.saved->shares_file(saved.value(), file)) continue;
      admission.files.push_back(file);
      attachments.push_back({{}, archive_.open(file)});
    }
    std::erase_if(admission.replica.exports, [&](const std::string& path) {
      Fd file = archive_.open_export(path);
      if (!file) return true;
      attachments.push_back({{}, std::move(file)});
      return false;
    });
    // What it has heard from an earlier chair after this job moved on says nothing of our events.
    const std::vector<double>& takeovers = replica_.charter.takeovers;
    const bool strayed = hello.launch == replica_.charter.launch && hello.term < takeovers.size();
    const double since =
        std::min(hello.last_time, strayed ? takeovers[hello.term] : hello.last_time);
    attachments.push_back({{}, memory_file_of(archive_.events_after(since))});
  }
  transmit(link, admission, std::move(attachments));
}

HostEntry Chair::entry_of(Link& link) {
  HostEntry entry = link.hello.entry;
  entry.remote = link.peer.has_value();
  const bool same_launch = link.hello.launch == replica_.charter.launch;
  // A chair that was cut off may have given out a number that is taken.
  std::erase_if(entry.survivors, [&](const Survivor& survivor) {
    if (same_launch && homes_.emplace(survivor.worker, entry.id).first->second == entry.id) {
      return false;
    }
    transmit(link, Kill{survivor.worker, true}, {});
    return true;
  });
  return entry;
}

void Chair::review() {
  const Millis patience = replica_.charter.patience();
  std::erase_if(parting_, [&](const auto& item) { return item.second.silence() > patience; });
  std::map<HostId, std::string> lost;
  std::set<HostId> present;
  for (const auto& [host, link] : links_) {
    const Millis silence = link.peer ? link.peer->silence() : Millis(0);
    if (link.end) {
      lost[host] = fmt::format("is gone ({})", *link.end);
    } else if (silence > patience) {
      lost[host] = fmt::format("was silent for {} s (--evict-after)",
                               std::chrono::duration<double>(patience).count());
    } else if (silence <= patience / 2) {
      present.insert(host);
    }
  }
  if (lost.empty()) return;
  if (!leads()) {
    for (const auto& [host, reason] : lost) links_.erase(host);
  } else if (replica_.charter.has_quorum(present)) {
    for (const auto& [host, reason] : lost) drop(host, reason);
  } else {
    over_ = true;
    const auto& [host, reason] = *lost.begin();
    hooks_.resigned(fmt::format("{} {}", links_.at(host).hello.card.label(), reason));
  }
}

void Chair::drop(HostId host, const std::string& reason) {
  const Card* listed = replica_.charter.roll.find(host);
  links_.erase(host);
  if (listed == nullptr || !leads()) return;
  const Card card = *listed;
  amend([host](Charter& charter) { charter.roll.remove(host); });
  log(host_event("host_leave", card, reason));
  tell([&](Coordinator& coordinator) {
    coordinator.lose_host(host, fmt::format("was lost with its host, which {}", reason));
  });
  for (std::set<HostId>& waiting : saves_) waiting.erase(host);
  note_kept(host);
}

void Chair::bench(HostId reporter, HostId other) {
  const auto link = links_.find(other);
  if (link == links_.end()) return;
  const std::optional<Peer>& peer = link->second.peer;
  if (peer && peer->silence() > replica_.charter.patience() / 4) return;  // It is lost to all.
  const Roll& roll = replica_.charter.roll;
  const auto [senior, junior] = std::minmax({roll.find(reporter), roll.find(other)});
  const HostId host = junior->id;
  const std::string reason = fmt::format("has no connection with {}", senior->label());
  part_with(host, Bench{reason});
  drop(host, reason);
}

void Chair::part_with(HostId host, const ToHost& last_word) {
  Link link = std::move(links_.extract(host).mapped());
  transmit(link, last_word, {});
  // Hanging up first could destroy the word on its way.
  link.peer.value().set_hooks({.receive = [](const std::string&, const Attachments&) {},
                               .lost = [this, host](const Peer::Loss&) { parting_.erase(host); }});
  parting_.erase(host);
  parting_.emplace(host, std::move(link.peer.value()));
}

void Chair::release(const Release& order) {
  const HostId host = order.host;
  if (!links_.contains(host)) return;
  const bool left = order.outcome.kind != Outcome::Kind::kFailed;
  log(host_event("host_leave", links_.at(host).hello.card,
                 left ? "has left" : "is sent away: " + order.outcome.message));
  if (host != self_) part_with(host, order);
  // A roll without its chair tells the others to choose a new one.
  amend([host](Charter& charter) {
    charter.roll.remove(host);
    charter.earlier.value().remove(host);
  });
  if (host == self_) {
    over_ = true;
    send(host, order);
  }
  for (std::set<HostId>& waiting : saves_) waiting.erase(host);
  note_kept(host);
}

void Chair::amend(const std::function<void(Charter&)>& change) {
  Charter charter = replica_.charter;
  if (!charter.earlier) charter.earlier = charter.roll;
  change(charter);
  announce(charter);
  amended_at_ = replica_.changes;
  confirm();
}

void Chair::confirm() {
  const auto confirmed = [this](const auto& item) {
    return !item.second.peer || item.second.changes >= amended_at_;
  };
  if (!replica_.charter.earlier || !std::ranges::all_of(links_, confirmed)) return;
  Charter charter = replica_.charter;
  charter.earlier.reset();
  announce(charter);
}

}  // namespace ripstop
