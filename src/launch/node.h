#pragma once

#include <optional>
#include <string>

#include "cluster/peer.h"
#include "launch/crew.h"
#include "launch/supervisor.h"

namespace ripstop::launch {

struct NodeSettings {
  CrewSettings crew;
  std::string name;
  std::uint32_t slots = 1;
  std::optional<std::uint32_t> index;
  std::uint16_t master_port = 0;
  std::string master_address;  ///< Replaces the supervisor's choice, unless it is empty.
  bool relays = false;         ///< Output goes to the supervisor instead of this process's own.
};

/// Runs one host's ranks as the supervisor says. Without a supervisor, it stops them.
class Node {
 public:
  /// `shares_process` says that the supervisor is in this one.
  Node(EventLoop& loop, const Credentials& credentials, std::string token, Address supervisor,
       const NodeSettings& settings, const Policy& policy, bool shares_process);

  void tick(Millis elapsed);
  /// This launcher has got a signal, and the supervisor has not.
  void interrupt(int signal);
  /// The launcher's exit status, once no rank is left.
  [[nodiscard]] std::optional<int> status() const;

 private:
  void call();
  void send(const ToServer& message);
  void receive(const std::string& frame);
  void lose(const Peer::Loss& loss);
  void leave(int status, int signal, Millis grace);
  [[nodiscard]] std::vector<std::string> variables_for(const Start& order) const;

  EventLoop& loop_;
  const Credentials& credentials_;
  std::string token_;
  Address supervisor_;
  const NodeSettings& settings_;
  const Policy& policy_;
  bool shares_process_;
  Crew crew_;
  std::optional<Peer> peer_;
  EventLoop::Watch beats_;
  bool heard_ = false;
  Millis unanswered_for_{0};
  std::optional<int> status_;
  Millis kill_in_{0};
};

}  // namespace ripstop::launch
