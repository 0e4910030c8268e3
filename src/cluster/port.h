#pragma once

#include <functional>
#include <list>
#include <set>
#include <string>

#include "cluster/peer.h"
#include "cluster/protocol.h"

namespace ripstop {

/// Where a host listens. It answers probes, hands on hosts that say Hello, and hangs up on all
/// else.
class Port {
 public:
  struct Hooks {
    std::function<Standing()> standing;
    std::function<void(const Hello&, Peer)> hello;
    /// Once for each stranger and reason, up to a limit.
    std::function<void(const std::string& message)> refused;
  };

  /// Throws UsageError.
  Port(EventLoop& loop, const Credentials& credentials, const Address& address, Hooks hooks);

  [[nodiscard]] Address address() const { return local_address(socket_); }
  void tick();

 private:
  using Caller = std::list<std::optional<Peer>>::iterator;

  void accept();
  void hear(Caller caller, const std::string& message);
  void lose(Caller caller, const Peer::Loss& loss);

  EventLoop& loop_;
  const Credentials& credentials_;
  Hooks hooks_;
  Fd socket_;
  EventLoop::Watch watch_;
  std::list<std::optional<Peer>> callers_;  // Oldest first.
  std::set<std::string> refusals_;
};

}  // namespace ripstop
