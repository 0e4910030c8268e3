#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "federated/message.h"
#include "federated/spool.h"
#include "net/event_loop.h"
#include "net/websocket.h"

namespace ripstop::federated {

/// Messages over a WebSocket: a head as text, then its files in chunks, from disk to disk. A
/// message is delivered whole or not at all. It may be dropped from inside an event.
class Link {
 public:
  static constexpr std::size_t kChunkBytes = std::size_t{256} << 10;
  static constexpr std::size_t kMostFiles = 10'000;
  /// Of heads that wait to be sent. With more, the other end is not reading, and the link closes.
  static constexpr std::size_t kMostUnsentBytes = std::size_t{256} << 20;

  struct Events {
    std::function<void()> opened;
    /// How many bytes of files may come with this head. If there are more, none is kept.
    std::function<std::uint64_t(const Message&)> allowance;
    /// If it throws FormatError, the link closes.
    std::function<void(Message)> received;
    std::function<void(const WebSocket::Closure&)> closed;
  };
  using Open = std::function<std::unique_ptr<WebSocket>(WebSocket::Events)>;

  /// `spool` must outlive it, and may be null if no file is ever allowed.
  Link(EventLoop& loop, const Spool* spool, const Open& open, Events events);

  /// Once it has opened. Throws UsageError if the head is too long.
  void send(Message message);
  /// The messages that are not yet out.
  [[nodiscard]] std::size_t backlog() const { return queue_.size(); }

 private:
  struct Transfer {
    Blob blob;  // Null if it is being skipped.
    std::uint64_t size = 0;
    std::uint64_t done = 0;
    Fd file;
  };
  struct Outgoing {
    std::string head;  // Empty once it is out.
    std::deque<Transfer> transfers;
  };

  void write_next(std::string buffer);
  void take(std::string_view bytes, bool is_text);
  void take_head(std::string_view text);
  void take_chunk(std::string_view bytes);
  void skip_files(const std::string& trouble);
  void fail(const WebSocket::Closure& closure);

  EventLoop& loop_;
  const Spool* spool_;
  std::shared_ptr<const Events> events_;  // Shared, so that they outlast a link that they drop.
  std::deque<Outgoing> queue_;
  std::size_t unsent_bytes_ = 0;  // Of its heads.
  std::optional<Message> arriving_;
  std::deque<Transfer> awaited_;
  EventLoop::Watch failure_;
  std::unique_ptr<WebSocket> socket_;
};

}  // namespace ripstop::federated
