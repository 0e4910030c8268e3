#pragma once

#include <chrono>
#include <cstddef>
#include <deque>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "base/fd.h"

namespace ripstop {

/// Two connected Unix stream sockets.
std::pair<Fd, Fd> socket_pair();

/// Length-prefixed frames over a Unix stream socket, each with at most one descriptor attached.
///
/// The sending and the receiving half share no state, so one thread may use each at a time.
/// A peer that has gone is no error: sends are dropped, and `closed()` turns true.
class Channel {
 public:
  static constexpr std::size_t kMaxFrameBytes = std::size_t{64} << 20;
  /// Throws FormatError if a frame of that length is too long.
  static void check_length(std::size_t length, std::size_t most = kMaxFrameBytes);

  explicit Channel(Fd socket) : socket_(std::move(socket)) {}

  [[nodiscard]] int fd() const { return socket_.get(); }

  /// Queues a frame for `flush`.
  void post(std::string_view frame, Fd attachment = {});
  /// Sends what the socket takes without blocking. Returns whether all is out.
  bool flush();
  /// Posts a frame, and blocks until all is out.
  void send(std::string_view frame, Fd attachment = {});

  /// The next frame, if it has arrived. Throws FormatError for one that is too long.
  std::optional<std::string> poll(std::size_t most_bytes = kMaxFrameBytes);
  /// Blocks for the next frame. Returns none if the peer has gone or `timeout` has passed.
  std::optional<std::string> receive(std::optional<std::chrono::milliseconds> timeout = {});
  /// The oldest descriptor that has arrived. Throws Error if there is none.
  Fd take_attachment();
  /// Whether the peer has gone and all its frames have been read.
  [[nodiscard]] bool closed() const { return closed_; }

 private:
  struct Outgoing {
    std::string bytes;
    Fd attachment;
  };

  bool read_some();

  Fd socket_;
  std::deque<Outgoing> outgoing_;
  std::string incoming_;
  std::deque<Fd> attachments_;
  bool closed_ = false;
};

}  // namespace ripstop
