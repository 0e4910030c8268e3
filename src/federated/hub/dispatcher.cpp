#include "federated/hub/dispatcher.h"

#include <algorithm>
#include <limits>
#include <utility>

#include <fmt/format.h>

#include "ripstop/errors.h"

namespace ripstop::federated {
namespace {

constexpr std::size_t kMostRequestBytes = std::size_t{16} << 20;

std::string key_of(const Member& researcher, const Message& message) {
  const std::string id = message.text("experiment");
  if (!is_name(id)) throw FormatError("an experiment's id is malformed");
  return researcher.name + "/" + id;
}

/// The experiment whose present round a node's message is about, or null.
auto* concerned(auto& experiments, const Message& message) {
  const auto found = experiments.find(message.text("experiment"));
  const bool is_present = found != experiments.end() && found->second.round &&
                          found->second.round->request().ticket == message.text("ticket");
  return is_present ? &found->second : nullptr;
}

}  // namespace

void Dispatcher::connect(ConnectionId connection, const Member& member) {
  members_[connection] = member;
}

void Dispatcher::disconnect(ConnectionId connection, const std::string& reason) {
  const auto entry = members_.extract(connection);
  if (!entry) return;
  const std::string& name = entry.mapped().name;
  if (floor_.presence(name).connection == connection) {
    floor_.nodes[name] = {std::nullopt, floor_.now};
    floor_.effects.emplace_back(Say{fmt::format("node {} is offline: {}", name, reason)});
  }
  for (auto& [key, experiment] : experiments_) {
    if (experiment.researcher != connection) continue;
    experiment.researcher.reset();
    experiment.forget_at = floor_.now + experiment.patience;
  }
  settle();
}

void Dispatcher::expel(const std::string& name) {
  for (const auto& [connection, member] : std::map(members_)) {
    if (member.name != name) continue;
    floor_.effects.emplace_back(HangUp{connection});
    disconnect(connection, "it has been revoked");
  }
  for (auto& [key, experiment] : experiments_) {
    if (key.starts_with(name + "/")) experiment.forget_at = floor_.now;
  }
  floor_.nodes[name].revoked = true;
  settle();
}

std::uint64_t Dispatcher::allowance(ConnectionId connection, const Message& message) const {
  const Member& member = members_.at(connection);
  if (member.role == Role::kResearcher) return std::numeric_limits<std::uint64_t>::max();
  const Experiment* experiment = concerned(experiments_, message);
  return experiment != nullptr ? experiment->round->allowance(member.name) : 0;
}

void Dispatcher::receive(ConnectionId connection, const Message& message) {
  const Member member = members_.at(connection);
  if (member.role == Role::kResearcher) {
    from_researcher(connection, member, message);
  } else {
    from_node(connection, member.name, message);
  }
  settle();
}

void Dispatcher::from_researcher(ConnectionId connection, const Member& researcher,
                                 const Message& message) {
  const std::string type = message.type();
  const std::string ticket = message.text("ticket");
  if (!is_name(ticket)) throw FormatError("a ticket is malformed");
  try {
    // With what the hub adds, it must still fit a message.
    if (!is_modest(message.head, kMostRequestBytes)) throw FormatError("it is too large");
    if (type == "round") return open_round(connection, researcher, message);
    if (type == "question") return polls_.open(connection, researcher, message);
    if (type != "cancel") throw FormatError("a researcher cannot send such a message");
    const auto found = experiments_.find(key_of(researcher, message));
    if (found == experiments_.end() || found->second.ticket != ticket) return;
    if (found->second.round) found->second.round->cancel();
    experiments_.erase(found);
  } catch (const FormatError& error) {
    floor_.send(connection, refusal(ticket, fmt::format("the hub refused it: {}", error.what())));
  }
}

void Dispatcher::open_round(ConnectionId connection, const Member& researcher,
                            const Message& message) {
  RoundRequest request = RoundRequest::from(message);
  if (!message.trouble.empty()) throw FormatError("the model " + message.trouble);
  const std::string key = key_of(researcher, message);
  const auto is_own = [prefix = researcher.name + "/"](const auto& item) {
    return item.first.starts_with(prefix);
  };
  if (!experiments_.contains(key) &&
      std::ranges::count_if(experiments_, is_own) >= kMostExperiments) {
    throw FormatError(fmt::format("{} has {} experiments open already. Close some", researcher.name,
                                  kMostExperiments));
  }
  Experiment& experiment = experiments_[key];
  if (experiment.researcher && experiment.researcher != connection) {
    if (experiment.ticket == request.ticket && *experiment.researcher > connection) {
      return;  // It was on its way when that connection was lost.
    }
    if (!experiment.told) {
      floor_.send(experiment.researcher,
                  refusal(experiment.ticket, "another process has taken the experiment over"));
    }
  }
  experiment.ticket = request.ticket;
  experiment.researcher = connection;
  experiment.patience = request.patience;
  experiment.told = false;
  if (experiment.round && experiment.round->request().ticket == request.ticket) return;
  if (experiment.round) experiment.round->cancel();
  experiment.round.reset();

  for (const auto& [name, blob] : message.files) experiment.parts[name] = blob;
  std::erase_if(experiment.parts, [&](const auto& part) {
    const auto wanted = request.parts.find(part.first);
    return wanted == request.parts.end() || wanted->second != part.second->id;
  });
  json::array lacking;
  for (const auto& [name, id] : request.parts) {
    if (!experiment.parts.contains(name)) lacking.emplace_back(name);
  }
  if (!lacking.empty()) {
    return floor_.send(connection,
                       {{"type", "need"}, {"ticket", request.ticket}, {"parts", lacking}});
  }
  experiment.round.emplace(floor_, ++rounds_, key, researcher, std::move(request),
                           experiment.parts);
}

void Dispatcher::from_node(ConnectionId connection, const std::string& node,
                           const Message& message) {
  const std::string type = message.type();
  if (type == "hello") return welcome(connection, node, object_of(message.at("tasks")));
  if (type == "answer") return polls_.take_answer(node, message);
  if (type != "result" && type != "progress" && type != "secure") {
    throw FormatError("a node cannot send such a message");
  }
  Experiment* experiment = concerned(experiments_, message);
  if (experiment == nullptr) return;
  if (type == "secure") return experiment->round->take_answer(node, message);
  if (!experiment->round->awaits(node)) return;
  if (type == "result") return experiment->round->take_result(node, message);
  if (!experiment->researcher || !is_modest(message.head, kMostReplyBytes)) return;
  Message progress{message.head};
  progress.head["node"] = node;
  floor_.effects.emplace_back(Send{*experiment->researcher, std::move(progress), true});
}

void Dispatcher::welcome(ConnectionId connection, const std::string& node,
                         const json::object& held) {
  const std::optional<ConnectionId> earlier = floor_.presence(node).connection;
  floor_.nodes[node] = {.connection = connection,
                        .fingerprint = members_.at(connection).fingerprint};
  if (!earlier) floor_.effects.emplace_back(Say{fmt::format("node {} is online", node)});
  if (earlier && earlier != connection) {  // The node has noticed its loss before the hub has.
    members_.erase(*earlier);
    floor_.effects.emplace_back(HangUp{*earlier});
  }
  for (auto& [key, experiment] : experiments_) {
    if (!experiment.round) continue;
    const json::value* ticket = held.if_contains(key);
    experiment.round->greet(
        node, ticket != nullptr && *ticket == json::value(experiment.round->request().ticket));
  }
}

Round* Dispatcher::round_numbered(std::uint64_t serial) {
  for (auto& [key, experiment] : experiments_) {
    if (experiment.round && experiment.round->serial() == serial) return &*experiment.round;
  }
  return nullptr;
}

void Dispatcher::checked(std::uint64_t round, const std::string& node,
                         const std::optional<std::string>& fault) {
  if (Round* open = round_numbered(round)) open->take_verdict(node, fault);
  settle();
}

void Dispatcher::reduced(std::uint64_t round, Files parts, const std::string& error) {
  for (auto& [key, experiment] : experiments_) {
    if (!experiment.round || experiment.round->serial() != round) continue;
    for (const auto& [name, blob] : parts) experiment.parts[name] = blob;
    experiment.round->take_reduction(std::move(parts), error);
    break;
  }
  settle();
}

void Dispatcher::advance(Millis now) {
  floor_.now = now;
  if (const std::optional<Millis> due = alarm(); due && *due <= now) settle();
}

void Dispatcher::settle() {
  polls_.advance();
  for (auto entry = experiments_.begin(); entry != experiments_.end();) {
    Experiment& experiment = entry->second;
    if (!experiment.researcher && floor_.now >= experiment.forget_at) {
      if (experiment.round) experiment.round->cancel();
      entry = experiments_.erase(entry);
      continue;
    }
    ++entry;
    if (!experiment.round) continue;
    experiment.round->advance();
    const std::optional<Message>& outcome = experiment.round->outcome();
    if (outcome && experiment.researcher && !std::exchange(experiment.told, true)) {
      floor_.send(experiment.researcher, outcome->head, outcome->files);
    }
  }
}

std::optional<Millis> Dispatcher::alarm() const {
  std::optional<Millis> first = polls_.alarm();
  const auto consider = [&](std::optional<Millis> time) {
    if (time && (!first || *time < *first)) first = time;
  };
  for (const auto& [key, experiment] : experiments_) {
    if (!experiment.researcher) consider(experiment.forget_at);
    if (experiment.round) consider(experiment.round->alarm());
  }
  return first;
}

std::vector<Effect> Dispatcher::take_effects() {
  return std::exchange(floor_.effects, {});
}

}  // namespace ripstop::federated
