// What the hosts tell the coordinator, and what it decides on its way to them.
#include <algorithm>

#include "base/overloaded.h"
#include "cluster/chair.h"
#include "cluster/event_log.h"
#include "net/wire.h"

namespace ripstop {

void Chair::receive(HostId host, const ToChair& message, Attachments attachments) {
  if (!leads()) return;
  const auto at_home = [&](WorkerId worker) {
    const auto home = homes_.find(worker);
    return home != homes_.end() && home->second == host;
  };
  tell([&](Coordinator& coordinator) {
    std::visit(Overloaded{
                   [&](const Pulse& pulse) {
                     links_.at(host).changes = pulse.changes;
                     coordinator.tick(host, pulse.elapsed);
                     confirm();
                   },
                   [&](const Started& start) {
                     if (at_home(start.worker)) coordinator.started(start.worker, start.pid);
                   },
                   [&](const FromWorker& word) {
                     if (at_home(word.worker)) hear(host, word, std::move(attachments));
                   },
                   [&](const Exited& end) {
                     if (at_home(end.worker)) coordinator.exited(end.worker, end.exit);
                   },
                   [&](const Kept&) { note_kept(host); },
                   [&](const Scale& scale) { coordinator.scale(host, scale.workers); },
                   [&](const Retire& wish) { coordinator.retire_host(host, wish.cause); },
                   [&](const StopJob& wish) { coordinator.stop(wish.cause); },
                   [&](const Inquire&) { send(host, Status{status()}); },
                   [&](const Unreachable& other) { bench(host, other.host); },
               },
               message);
  });
}

void Chair::hear(HostId host, const FromWorker& word, Attachments attachments) {
  for (Attachment& upload : attachments) uploads_[upload.id] = std::move(upload.file);
  const auto* file = std::get_if<Export>(&word.message);
  if (file == nullptr) {
    coordinator_.value().receive(word.worker, word.message);
    return;
  }
  follow(replica_, *file);
  for (auto& [other, link] : links_) {
    send(other, *file, other == host ? std::vector<BufferId>{} : std::vector{file->buffer});
  }
}

void Chair::note_kept(HostId host) {
  for (std::set<HostId>& waiting : saves_) {
    if (waiting.erase(host) != 0) break;
  }
  while (!saves_.empty() && saves_.front().empty()) {
    saves_.pop_front();
    tell([](Coordinator& coordinator) { coordinator.saved(); });
  }
}

void Chair::tick(Millis elapsed) {
  for (auto& [host, link] : links_) {
    if (link.peer) transmit(link, Pulse{}, {});
  }
  review();
  tell([elapsed](Coordinator& coordinator) { coordinator.tick(elapsed); });
}

void Chair::abort(const Outcome& outcome) {
  tell([&](Coordinator& coordinator) { coordinator.abort(outcome); });
}

std::string Chair::status() const {
  json::object status = coordinator_.value().status();
  json::array& hosts = status["hosts"].emplace_array();
  for (const Card& card : replica_.charter.roll.hosts) {
    hosts.emplace_back(json::object{
        {"host", card.name},
        {"address", card.address.port != 0 ? json::value(card.address.text()) : nullptr},
        {"coordinator", card.id == self_}});
  }
  return to_text(status);
}

void Chair::tell(const std::function<void(Coordinator&)>& input) {
  if (!leads()) return;
  Coordinator& coordinator = coordinator_.value();
  const bool nested = std::exchange(applying_, true);
  try {
    input(coordinator);
  } catch (const FormatError&) {
    applying_ = nested;  // It costs the host that said it its link.
    throw;
  }
  if (nested) return;
  const Overloaded apply{
      [this](const Send& order) { deliver(order); },
      [this](const Spawn& spawn) {
        homes_[spawn.worker] = spawn.host;
        announce(spawn);
      },
      [this](const Kill& kill) { send(homes_.at(kill.worker), kill); },
      [this](const Save& save) { keep(save); },
      [this](const Note& note) { announce(note); },
      [this](const Release& order) { release(order); },
      [this](const Sweep& sweep) {
        uploads_.clear();
        for (auto& [host, link] : links_) link.copied.clear();
        announce(sweep);
      },
      [this](const Event& event) { log(event); },
      [this](const Conclude& end) {
        over_ = true;
        announce(end);
      },
  };
  for (Effects effects; !over_ && !(effects = coordinator.take_effects()).empty();) {
    for (const Effect& effect : effects) {
      if (!over_) std::visit(apply, effect);
    }
  }
  applying_ = false;
}

void Chair::deliver(const Send& order) {
  std::map<HostId, std::vector<WorkerId>> by_host;
  for (const WorkerId worker : order.workers) by_host[homes_.at(worker)].push_back(worker);
  for (auto& [host, workers] : by_host) {
    std::vector<BufferId> foreign = buffers_named_in(order.message);
    std::erase_if(foreign, [this, host = host](BufferId id) {
      return !uploads_.contains(id) || homes_.at(id.owner) == host;
    });
    send(host, Send{std::move(workers), order.message}, foreign);
  }
}

void Chair::keep(const Save& save) {
  follow(replica_, Keep{save.manifest});
  saves_.push_back(gathered());
  std::map<HostId, BufferId> copies;
  for (const BufferId copy : save.copies) copies.emplace(homes_.at(copy.owner), copy);
  for (auto& [host, link] : links_) {
    const auto copy = copies.find(host);
    const Keep order{save.manifest,
                     copy != copies.end() ? std::vector{copy->second} : save.content};
    std::vector<BufferId> foreign = order.content;
    std::erase_if(foreign,
                  [this, host = host](BufferId id) { return homes_.at(id.owner) == host; });
    send(host, order, foreign);
  }
}

void Chair::log(const Event& event) {
  const auto count = [&](std::string_view key) { return count_of(event.fields.at(key)); };
  // The chair before may have logged a step that no worker learnt of, and has logged these joins.
  if (event.name == "step" && std::exchange(may_repeat_step_, false) &&
      count("step") + 1 == replica_.next_step) {
    return;
  }
  if (event.name == "join" && replica_.joined.contains(static_cast<WorkerId>(count("worker")))) {
    return;
  }
  if (event.name == "stopping") {
    if (replica_.charter.stopping) return;
    amend([&](Charter& charter) { charter.stopping = string_of(event.fields.at("message")); });
  }
  announce(Line{event_line(time_after(replica_.last_time), event.name, event.fields)});
}

void Chair::announce(const ToHost& message) {
  follow(replica_, message);
  // Its own host comes last, because that may answer at once.
  const std::string encoded = alone() ? "" : wire::encode(message);
  for (auto& [host, link] : links_) {
    if (link.peer) link.peer->send(encoded);
  }
  send(self_, message);
}

void Chair::send(HostId host, const ToHost& message, const std::vector<BufferId>& needed) {
  const auto link = links_.find(host);
  if (link == links_.end()) return;
  Attachments attachments;
  for (const BufferId id : needed) {
    if (!link->second.copied.insert(id).second) continue;
    attachments.push_back({id, uploads_.at(id).duplicate()});
  }
  transmit(link->second, message, std::move(attachments));
}

void Chair::transmit(Link& link, const ToHost& message, Attachments attachments) {
  if (link.peer) {
    link.peer->send(wire::encode(message), attachments);
  } else {
    hooks_.obey(message, std::move(attachments));
  }
}

}  // namespace ripstop
