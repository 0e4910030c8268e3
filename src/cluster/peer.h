#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "collective/buffer.h"
#include "net/address.h"
#include "net/event_loop.h"
#include "net/secure_channel.h"

namespace ripstop {

/// A buffer that goes with a message. On another host it arrives as a copy.
struct Attachment {
  BufferId id;
  Fd file;
};
using Attachments = std::vector<Attachment>;

/// Messages to and from another host, in order. Attachments travel in chunks, so that a state of
/// any size neither blocks the loop nor looks like silence.
///
/// Hooks are called from the loop, never from a method. A hook may drop or move the Peer.
class Peer {
 public:
  struct Loss {
    enum class Kind : std::uint8_t { kCut, kDead, kStranger };
    Kind kind = Kind::kCut;
    std::string reason;
  };
  struct Hooks {
    /// May throw FormatError, which ends the connection.
    std::function<void(const std::string& message, Attachments attachments)> receive;
    /// The last call.
    std::function<void(const Loss&)> lost;
  };

  /// Calls a host.
  Peer(EventLoop& loop, const Credentials& credentials, const Address& address, Hooks hooks);
  /// Answers one.
  Peer(EventLoop& loop, const Credentials& credentials, Fd socket, Hooks hooks);
  Peer(Peer&& other) noexcept = default;
  Peer& operator=(Peer&& other) = delete;
  ~Peer();

  void set_hooks(Hooks hooks);
  void send(std::string message, const Attachments& attachments = {});
  /// Ends the connection if its host vanishes for this long. A suspended process is still there,
  /// for as long as its buffers take what is sent.
  void give_up_after(std::chrono::milliseconds time);

  /// Since anything came from it, or else since the connection was begun.
  [[nodiscard]] std::chrono::milliseconds silence() const;
  /// "name (10.0.0.2:7000)", as far as that is known.
  [[nodiscard]] std::string label() const;
  /// This host's IP address on the route to it.
  [[nodiscard]] std::string local_ip() const;

 private:
  class Connection;
  std::shared_ptr<Connection> connection_;
};

}  // namespace ripstop
