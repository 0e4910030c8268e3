#pragma once

#include <cstdint>
#include <string>

#include "launch/loop_thread.h"
#include "launch/rendezvous.h"
#include "launch/server.h"

namespace ripstop::launch {

/// The rendezvous of ranks that another launcher has started. Rank 0 serves it, on a thread.
class Venue {
 public:
  /// Listens on HOST:PORT. Throws UsageError.
  Venue(const std::string& endpoint, const std::string& token);

  [[nodiscard]] std::uint16_t port() const { return port_; }

 private:
  void lose(LinkId link);

  EventLoop loop_;
  Credentials credentials_;
  Rendezvous rendezvous_;
  Server server_;
  std::uint16_t port_;
  EventLoop::Watch ticks_;
  LoopThread thread_;
};

}  // namespace ripstop::launch
