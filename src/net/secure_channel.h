// The connection between two hosts. docs/formats.md describes its bytes.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "base/fd.h"
#include "ripstop/errors.h"

struct ssl_ctx_st;
struct ssl_st;

namespace ripstop {

/// Rises whenever a message between hosts, or between a host and its workers, changes.
inline constexpr std::uint32_t kProtocolVersion = 3;

/// The other end is not of this job, and trying again will not change that. The text goes on from
/// that end's name: "has another RIPSTOP_TOKEN".
class Stranger : public Error {
 public:
  using Error::Error;
};

/// The end of a connection. `dead` says that the other end's process is known to be gone.
class Disconnected : public Error {
 public:
  Disconnected(const std::string& reason, bool dead) : Error(reason), dead(dead) {}
  bool dead;
};

/// A host's name, and the key that the job's token gives.
class Credentials {
 public:
  Credentials(std::string_view name, std::string_view token);
  Credentials(const Credentials&) = delete;
  Credentials& operator=(const Credentials&) = delete;
  ~Credentials();

  [[nodiscard]] const std::string& name() const { return name_; }

 private:
  friend class SecureChannel;

  std::string name_;
  std::array<unsigned char, 32> key_{};
  std::unique_ptr<ssl_ctx_st, void (*)(ssl_ctx_st*)> context_;
};

/// Frames over TCP. After a line in the clear with the protocol version and the host's name, it is
/// TLS 1.3 with a pre-shared key, so each end proves that it has the token. It never blocks.
class SecureChannel {
 public:
  enum class Side : bool { kCaller, kListener };

  /// `credentials` must outlive it.
  SecureChannel(Fd socket, Side side, const Credentials& credentials);

  [[nodiscard]] const Fd& socket() const { return socket_; }
  [[nodiscard]] bool established() const { return established_; }
  /// Empty until it has greeted, and only a claim until the channel is established.
  [[nodiscard]] const std::string& peer_name() const { return peer_name_; }

  /// Queues a frame for `flush`.
  void post(std::string_view frame);
  /// Sends what the socket takes. Returns whether that was all that can be sent now.
  bool flush();

  /// Takes some of what has arrived, and returns whether anything had. Throws Stranger or
  /// Disconnected. Call `next` until it gives none before reading again.
  bool read();
  /// Throws FormatError for a frame that is too long.
  std::optional<std::string> next();

 private:
  void take_greeting();
  void decrypt();

  Fd socket_;
  std::unique_ptr<ssl_st, void (*)(ssl_st*)> tls_;
  bool greeted_ = false;
  bool established_ = false;
  std::string peer_name_;
  std::string unencrypted_;
  std::string unsent_;
  std::string undecrypted_;
  std::string frames_;
  std::size_t consumed_ = 0;  // Of `frames_`.
  int error_ = 0;
};

}  // namespace ripstop
