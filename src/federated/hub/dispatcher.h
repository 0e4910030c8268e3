// The hub's state machine. Messages and time go in, and effects come out; it does no I/O.
//
// Nothing here needs to survive a restart. The researcher's folder has an experiment's state, and
// the hub only keeps copies of its parts. A researcher that reconnects asks for its round again,
// under the same ticket, and is told which parts the hub lacks.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "federated/hub/effects.h"
#include "federated/hub/polls.h"
#include "federated/hub/round.h"

namespace ripstop::federated {

class Dispatcher {
 public:
  static constexpr int kMostExperiments = 1024;  ///< Of one researcher, that the hub remembers.

  Dispatcher() = default;
  Dispatcher(const Dispatcher&) = delete;
  Dispatcher& operator=(const Dispatcher&) = delete;

  void connect(ConnectionId connection, const Member& member);
  void disconnect(ConnectionId connection, const std::string& reason);
  /// Disconnects a member that has been revoked. Its updates count in no round that is still open.
  void expel(const std::string& name);

  /// The bytes of files that are worth storing for this head.
  [[nodiscard]] std::uint64_t allowance(ConnectionId connection, const Message& message) const;
  /// Throws FormatError, after which the connection should end.
  void receive(ConnectionId connection, const Message& message);

  void checked(std::uint64_t round, const std::string& node,
               const std::optional<std::string>& fault);
  void reduced(std::uint64_t round, Files parts, const std::string& error);

  /// Sets the time, which counts from the hub's start.
  void advance(Millis now);
  /// When to call `advance` at the latest.
  [[nodiscard]] std::optional<Millis> alarm() const;

  std::vector<Effect> take_effects();

 private:
  struct Experiment {
    std::optional<ConnectionId> researcher;
    std::string ticket;   // Of its last request.
    Millis forget_at{0};  // Once the researcher is gone.
    Millis patience{0};
    Files parts;
    std::optional<Round> round;
    bool told = false;  // Whether this connection has been sent the outcome.
  };

  void from_researcher(ConnectionId connection, const Member& researcher, const Message& message);
  void open_round(ConnectionId connection, const Member& researcher, const Message& message);
  void from_node(ConnectionId connection, const std::string& node, const Message& message);
  void welcome(ConnectionId connection, const std::string& node, const json::object& held);
  Round* round_numbered(std::uint64_t serial);
  void settle();

  Floor floor_;
  Polls polls_{floor_};
  std::map<ConnectionId, Member> members_;
  std::map<std::string, Experiment> experiments_;  // By "researcher/id".
  std::uint64_t rounds_ = 0;
};

}  // namespace ripstop::federated
