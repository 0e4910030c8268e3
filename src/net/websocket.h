// WebSocket over TLS 1.3, from Boost.Beast, which this interface keeps out of every other file.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "base/fd.h"
#include "net/address.h"
#include "net/event_loop.h"
#include "net/identity.h"
#include "net/proxy.h"

namespace ripstop {

/// One connection. It pings a silent peer, and gives it up after a minute. Dropping it closes the
/// socket and ends all events, which is allowed from inside one.
class WebSocket {
 public:
  static constexpr std::size_t kMostMessageBytes = std::size_t{32} << 20;

  struct Closure {
    std::string reason;
    bool refused = false;  ///< The other end has said no, so trying again is of no use.
  };
  /// None of them is called from within a method.
  struct Events {
    std::function<void()> opened;
    std::function<void(std::string_view bytes, bool is_text)> received;
    std::function<void(std::string spent)> written;
    std::function<void(const Closure&)> closed;
  };

  struct Destination {
    Address address;          ///< Its `ip` may be a name.
    std::string fingerprint;  ///< Nothing is sent to an end with another certificate.
    std::string path;
    std::string secret;  ///< A bearer token, or empty.
    std::optional<Proxy> proxy;
  };
  WebSocket(EventLoop& loop, const Identity& identity, Destination destination, Events events);

  struct Caller {
    std::string fingerprint;
    std::string path;
    std::string secret;
  };
  /// Returns the reason to refuse a caller, if there is one. With an empty one it merely hangs up,
  /// and the caller may try again.
  using Doorman = std::function<std::optional<std::string>(const Caller&)>;
  WebSocket(EventLoop& loop, const Identity& identity, Fd socket, Doorman doorman, Events events);

  WebSocket(const WebSocket&) = delete;
  WebSocket& operator=(const WebSocket&) = delete;
  ~WebSocket();

  /// Sends one message. Call it after `opened`, and again only after `written`.
  void write(std::string bytes, bool is_text);

 private:
  class Connection;
  std::shared_ptr<Connection> connection_;
};

}  // namespace ripstop
