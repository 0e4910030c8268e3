#pragma once

#include <functional>
#include <map>
#include <string>

#include "cluster/peer.h"
#include "launch/messages.h"

namespace ripstop::launch {

/// The supervisor's end of all links.
class Server {
 public:
  struct Hooks {
    std::function<void(LinkId, const ToServer&)> receive;
    /// Only for a link that has spoken, and so has the token.
    std::function<void(LinkId)> lost;
  };

  /// Throws UsageError.
  Server(EventLoop& loop, const Credentials& credentials, const Address& address, Hooks hooks);

  [[nodiscard]] Address address() const { return local_address(socket_); }
  /// Does nothing if the link is gone.
  void send(LinkId link, ToClient message);
  void hang_up(LinkId link) { links_.erase(link); }

 private:
  struct Link {
    Peer peer;
    bool has_spoken = false;
  };

  void accept();
  void hear(LinkId link, const std::string& frame);

  EventLoop& loop_;
  const Credentials& credentials_;
  Hooks hooks_;
  Fd socket_;
  EventLoop::Watch accepting_;
  EventLoop::Watch sweeping_;
  std::map<LinkId, Link> links_;
  LinkId last_link_ = 0;
  std::string outward_ip_;
};

}  // namespace ripstop::launch
