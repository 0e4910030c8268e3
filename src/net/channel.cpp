#include "net/channel.h"

#include <poll.h>
#include <sys/socket.h>

#include <array>
#include <cerrno>
#include <cstdint>
#include <cstring>

#include <fmt/format.h>

#include "ripstop/errors.h"

namespace ripstop {
namespace {

using Length = std::uint32_t;

/// A message header with room for one descriptor.
struct Envelope {
  Envelope(char* data, std::size_t size) : part{data, size} {
    header.msg_iov = &part;
    header.msg_iovlen = 1;
    header.msg_control = control.data();
    header.msg_controllen = control.size();
  }

  iovec part;
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  msghdr header{};
};

/// Returns false after `timeout_ms`, which is -1 for none.
bool wait_for(int fd, short events, int timeout_ms) {
  pollfd request{.fd = fd, .events = events, .revents = 0};
  return ::poll(&request, 1, timeout_ms) != 0;
}

}  // namespace

std::pair<Fd, Fd> socket_pair() {
  std::array<int, 2> fds{};
  check_system(::socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, fds.data()), "create sockets");
  return {Fd(fds[0]), Fd(fds[1])};
}

void Channel::check_length(std::size_t length, std::size_t most) {
  if (length > most) {
    throw FormatError(fmt::format("a message of {} bytes is over the limit of {}", length, most));
  }
}

void Channel::post(std::string_view frame, Fd attachment) {
  check_length(frame.size());
  if (attachment || outgoing_.empty()) outgoing_.push_back({{}, std::move(attachment)});
  const auto length = static_cast<Length>(frame.size());
  outgoing_.back().bytes.append(reinterpret_cast<const char*>(&length), sizeof length) += frame;
}

bool Channel::flush() {
  while (!outgoing_.empty()) {
    Outgoing& next = outgoing_.front();
    Envelope envelope(next.bytes.data(), next.bytes.size());
    if (next.attachment) {
      cmsghdr* rights = CMSG_FIRSTHDR(&envelope.header);
      rights->cmsg_level = SOL_SOCKET;
      rights->cmsg_type = SCM_RIGHTS;
      rights->cmsg_len = CMSG_LEN(sizeof(int));
      const int attached = next.attachment.get();
      std::memcpy(CMSG_DATA(rights), &attached, sizeof attached);
    } else {
      envelope.header.msg_controllen = 0;
    }
    const ssize_t sent = ::sendmsg(fd(), &envelope.header, MSG_DONTWAIT | MSG_NOSIGNAL);
    if (sent >= 0) {
      next.attachment = {};
      next.bytes.erase(0, static_cast<std::size_t>(sent));
      if (next.bytes.empty()) outgoing_.pop_front();
    } else if (errno == EAGAIN) {
      return false;
    } else if (errno == EPIPE || errno == ECONNRESET) {
      outgoing_.clear();
    } else if (errno != EINTR) {
      check_system(-1, "send a message");
    }
  }
  return true;
}

void Channel::send(std::string_view frame, Fd attachment) {
  post(frame, std::move(attachment));
  while (!flush()) wait_for(fd(), POLLOUT, -1);
}

bool Channel::read_some() {
  std::array<char, 16384> chunk;
  Envelope envelope(chunk.data(), chunk.size());
  const ssize_t count = ::recvmsg(fd(), &envelope.header, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
  if (count < 0 && errno == EAGAIN) return false;
  if (count <= 0) {
    closed_ = true;
    return false;
  }
  if (const cmsghdr* rights = CMSG_FIRSTHDR(&envelope.header)) {
    for (std::size_t at = 0; CMSG_LEN(at + sizeof(int)) <= rights->cmsg_len; at += sizeof(int)) {
      int attached = -1;
      std::memcpy(&attached, CMSG_DATA(rights) + at, sizeof attached);
      attachments_.emplace_back(attached);
    }
  }
  incoming_.append(chunk.data(), static_cast<std::size_t>(count));
  return true;
}

std::optional<std::string> Channel::poll(std::size_t most_bytes) {
  while (true) {
    Length length = 0;
    if (incoming_.size() >= sizeof length) {
      std::memcpy(&length, incoming_.data(), sizeof length);
      check_length(length, most_bytes);
      if (incoming_.size() >= sizeof length + length) {
        std::string frame = incoming_.substr(sizeof length, length);
        incoming_.erase(0, sizeof length + length);
        return frame;
      }
    }
    if (!read_some()) return std::nullopt;
  }
}

std::optional<std::string> Channel::receive(std::optional<std::chrono::milliseconds> timeout) {
  const int timeout_ms = timeout ? static_cast<int>(timeout->count()) : -1;
  while (true) {
    if (auto frame = poll()) return frame;
    if (closed_ || !wait_for(fd(), POLLIN, timeout_ms)) return std::nullopt;
  }
}

Fd Channel::take_attachment() {
  if (attachments_.empty()) {
    throw Error("a descriptor was lost on its way. Raise the limit on open files (ulimit -n).");
  }
  Fd attachment = std::move(attachments_.front());
  attachments_.pop_front();
  return attachment;
}

}  // namespace ripstop
