#pragma once

#include <functional>
#include <optional>
#include <string>

#include "federated/link.h"
#include "federated/profile.h"

namespace ripstop::federated {

/// A member's link to its hub, which it dials again whenever it is lost.
class Uplink {
 public:
  /// `closed` also follows each failed try. After one that was refused, there is no other.
  Uplink(EventLoop& loop, const Profile& profile, const Spool* spool, Link::Events events);

  [[nodiscard]] bool online() const { return online_; }
  [[nodiscard]] bool to_own_hub() const { return to_own_hub_; }
  [[nodiscard]] std::size_t backlog() const { return link_ ? link_->backlog() : 0; }

  /// Without a link, the message is dropped.
  void send(Message message);

 private:
  void dial();
  void lose(const WebSocket::Closure& closure);

  EventLoop& loop_;
  const Profile& profile_;
  const Spool* spool_;
  Link::Events events_;
  std::optional<Link> link_;
  bool online_ = false;
  bool to_own_hub_ = false;
  Millis pause_;
  EventLoop::Watch next_try_;
};

}  // namespace ripstop::federated
