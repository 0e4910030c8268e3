#include "cluster/peer.h"

#include <algorithm>
#include <deque>
#include <optional>
#include <system_error>

#include <fmt/format.h>

#include "net/wire.h"

namespace ripstop {
namespace {

using Clock = std::chrono::steady_clock;

constexpr std::size_t kChunkBytes = std::size_t{256} << 10;
constexpr std::uint64_t kMostAttachmentBytes = std::uint64_t{1} << 40;
/// Reads or writes, after which the loop's other work gets a turn.
constexpr int kTurn = 16;

struct Announcement {
  BufferId id;
  std::uint64_t size = 0;
};

/// Its frame is followed by the attachments' bytes, in frames of their own.
struct Header {
  std::string message;
  std::vector<Announcement> attachments;
};

/// What remains to be copied of one attachment.
struct Remainder {
  std::unique_ptr<Mapping> mapping;
  std::span<std::byte> bytes;

  Remainder(const Fd& file, Mapping::Access access)
      : mapping(std::make_unique<Mapping>(file, access)), bytes(mapping->bytes()) {}

  std::span<std::byte> take(std::size_t most) {
    const std::span<std::byte> front = bytes.first(std::min(most, bytes.size()));
    bytes = bytes.subspan(front.size());
    return front;
  }
};

}  // namespace

class Peer::Connection : public std::enable_shared_from_this<Connection> {
 public:
  Connection(EventLoop& loop, SecureChannel channel, std::string where, Hooks hooks)
      : hooks(std::move(hooks)),
        channel(std::move(channel)),
        where(std::move(where)),
        loop_(loop) {}

  /// `error` is the errno of a call that has failed at once.
  void start(int error) {
    if (error != 0) {
      const bool dead = nobody_listens(channel.socket(), error);
      later([this, error, dead] {
        lose({dead ? Loss::Kind::kDead : Loss::Kind::kCut, std::system_category().message(error)});
      });
      writing_ = true;
      return;
    }
    readable_ = loop_.when_readable(channel.socket().get(), [this] { read(); });
    write();
  }

  void close() {
    open_ = false;
    readable_.reset();
    writable_.reset();
  }

  void send(std::string message, const Attachments& attachments) {
    if (!open_) return;
    Header header{std::move(message)};
    std::vector<Remainder> contents;
    for (const Attachment& attachment : attachments) {
      contents.emplace_back(attachment.file, Mapping::Access::kRead);
      header.attachments.push_back({attachment.id, contents.back().bytes.size()});
    }
    outgoing_.emplace_back(wire::encode(header));
    std::ranges::move(contents, std::back_inserter(outgoing_));
    // Messages that one event has caused share a packet.
    if (!std::exchange(writing_, true)) later([this] { write(); });
  }

  Hooks hooks;
  SecureChannel channel;
  std::string where;
  Clock::time_point heard = Clock::now();

 private:
  void later(std::function<void()> action) {
    loop_.post([weak = weak_from_this(), action = std::move(action)] {
      if (const auto self = weak.lock(); self && self->open_) action();
    });
  }

  /// Gives the channel about a chunk's worth of frames.
  void refill() {
    for (std::size_t bytes = 0; bytes < kChunkBytes && !outgoing_.empty();) {
      auto* content = std::get_if<Remainder>(&outgoing_.front());
      const std::string_view frame = content != nullptr ? text_of(content->take(kChunkBytes))
                                                        : std::get<std::string>(outgoing_.front());
      if (!frame.empty()) channel.post(frame);
      bytes += frame.size();
      if (content == nullptr || content->bytes.empty()) outgoing_.pop_front();
    }
  }

  void write() {
    for (int turn = 0; turn < kTurn && channel.flush(); ++turn) {
      if (outgoing_.empty() || !channel.established()) {
        writing_ = false;
        writable_.reset();
        return;
      }
      refill();
    }
    writing_ = true;
    if (!writable_) writable_ = loop_.when_writable(channel.socket().get(), [this] { write(); });
  }

  void read() {
    const auto self = shared_from_this();
    try {
      for (int turn = 0; turn < kTurn && open_; ++turn) {
        const bool shaking_hands = !channel.established();
        if (!channel.read()) break;
        // Only whoever has the token can keep a connection alive.
        if (channel.established()) heard = Clock::now();
        if (shaking_hands) write();
        for (std::optional<std::string> frame; open_ && (frame = channel.next());) take(*frame);
      }
    } catch (const Stranger& stranger) {
      lose({Loss::Kind::kStranger, stranger.what()});
    } catch (const FormatError& error) {
      lose({Loss::Kind::kCut, fmt::format("it broke the protocol: {}", error.what())});
    } catch (const Disconnected& end) {
      lose({end.dead ? Loss::Kind::kDead : Loss::Kind::kCut, end.what()});
    }
  }

  void take(const std::string& frame) {
    if (incoming_.empty()) {
      begin(wire::decode<Header>(frame));
    } else {
      Remainder& content = incoming_.front();
      if (frame.size() > content.bytes.size()) throw FormatError("an attachment is too long");
      std::ranges::copy(bytes_of(frame), content.take(frame.size()).begin());
      if (content.bytes.empty()) incoming_.pop_front();
    }
    if (!incoming_.empty()) return;
    const auto receive = hooks.receive;  // It may replace itself.
    receive(message_, std::exchange(attachments_, {}));
  }

  void begin(Header header) {
    message_ = std::move(header.message);
    for (const auto [id, size] : header.attachments) {
      if (size > kMostAttachmentBytes) throw FormatError("an attachment is over the limit");
      attachments_.push_back({id, create_memory_file(size)});
      if (size > 0) incoming_.emplace_back(attachments_.back().file, Mapping::Access::kWrite);
    }
  }

  void lose(const Loss& loss) {
    if (!open_) return;
    close();
    const auto lost = hooks.lost;
    lost(loss);
  }

  EventLoop& loop_;
  bool open_ = true;
  bool writing_ = false;  // Something will call `write`.
  std::deque<std::variant<std::string, Remainder>> outgoing_;
  std::string message_;
  Attachments attachments_;
  std::deque<Remainder> incoming_;
  EventLoop::Watch readable_;
  EventLoop::Watch writable_;
};

Peer::Peer(EventLoop& loop, const Credentials& credentials, const Address& address, Hooks hooks) {
  Dial call = dial(address);
  connection_ = std::make_shared<Connection>(
      loop, SecureChannel(std::move(call.socket), SecureChannel::Side::kCaller, credentials),
      address.text(), std::move(hooks));
  connection_->start(call.error);
}

Peer::Peer(EventLoop& loop, const Credentials& credentials, Fd socket, Hooks hooks) {
  std::string where = remote_address(socket).ip;
  connection_ = std::make_shared<Connection>(
      loop, SecureChannel(std::move(socket), SecureChannel::Side::kListener, credentials),
      std::move(where), std::move(hooks));
  connection_->start(0);
}

Peer::~Peer() {
  if (connection_) connection_->close();
}

void Peer::set_hooks(Hooks hooks) {
  connection_->hooks = std::move(hooks);
}

void Peer::send(std::string message, const Attachments& attachments) {
  connection_->send(std::move(message), attachments);
}

std::chrono::milliseconds Peer::silence() const {
  return std::chrono::floor<std::chrono::milliseconds>(Clock::now() - connection_->heard);
}

std::string Peer::label() const {
  const std::string& name = connection_->channel.peer_name();
  return name.empty() ? connection_->where : fmt::format("{} ({})", name, connection_->where);
}

void Peer::give_up_after(std::chrono::milliseconds time) {
  ripstop::give_up_after(connection_->channel.socket(), time);
}

std::string Peer::local_ip() const {
  return local_address(connection_->channel.socket()).ip;
}

}  // namespace ripstop
