// What the hub's state machine asks of the world, and what its parts share.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "federated/message.h"
#include "federated/method.h"
#include "federated/secure/collector.h"

namespace ripstop::federated {

using ConnectionId = std::uint64_t;

struct Send {
  ConnectionId to = 0;
  Message message;
  bool droppable = false;  ///< For a peer that is behind, it is better left out.
};

/// Answer with `Dispatcher::checked`.
struct Check {
  std::uint64_t round = 0;
  std::string node;
  Blob update;
  Blob model;
};

/// Answer with `Dispatcher::reduced`.
struct Reduce {
  std::uint64_t round = 0;
  Aggregation aggregation;
  std::optional<Opening> opening;  ///< In place of its updates, if they are masked.
};

/// The connection is already forgotten.
struct HangUp {
  ConnectionId connection = 0;
};

struct Say {
  std::string text;
};

using Effect = std::variant<Send, Check, Reduce, HangUp, Say>;

/// The outcome of a request that was not carried out.
inline json::object refusal(const json::string_view ticket, const std::string& cause) {
  return {{"type", "outcome"}, {"ticket", ticket}, {"replies", json::object{}}, {"error", cause}};
}

struct Presence {
  std::optional<ConnectionId> connection;
  Millis since{0};  ///< When it was last lost. Never seen counts as lost when the hub started.
  bool revoked = false;
  std::string fingerprint;
};

struct Floor {
  Millis now{0};
  std::map<std::string, Presence> nodes;
  std::vector<Effect> effects;

  [[nodiscard]] Presence presence(const std::string& node) const {
    const auto found = nodes.find(node);
    return found == nodes.end() ? Presence{} : found->second;
  }

  void send(std::optional<ConnectionId> to, json::object head, Files files = {}) {
    if (to) effects.emplace_back(Send{*to, {std::move(head), std::move(files)}});
  }
};

}  // namespace ripstop::federated
