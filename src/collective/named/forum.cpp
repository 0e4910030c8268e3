#include "collective/named/forum.h"

#include <poll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <list>
#include <system_error>
#include <utility>
#include <variant>

#include <fmt/format.h>

#include "net/wire.h"
#include "ripstop/errors.h"

namespace ripstop::named {
namespace {

struct Hello {
  std::uint64_t token = 0;  ///< That of the rank that is called.
  std::uint64_t rank = 0;
};

/// Besides the ranks, the callers that have yet to show the token. The oldest makes room.
constexpr std::size_t kMostStrangers = 64;

/// News, or why the sender has given up.
using Frame = std::variant<News, std::string>;

void nap_on(std::vector<pollfd>& requests) {
  ::poll(requests.data(), requests.size(), static_cast<int>(kNapTime.count()));
}

Channel call(const Card& card, std::size_t own, Seconds timeout,
             const std::function<void()>& check) {
  auto [socket, error] = dial(card.address);
  std::vector<pollfd> connected = {{.fd = socket.get(), .events = POLLOUT}};
  for (const auto start = Clock::now(); error == 0 && connected[0].revents == 0; check()) {
    nap_on(connected);
    socklen_t size = sizeof error;
    ::getsockopt(socket.get(), SOL_SOCKET, SO_ERROR, &error, &size);
    if (Clock::now() - start > timeout) error = ETIMEDOUT;
  }
  if (error != 0) {
    throw JobFailed(fmt::format("cannot reach rank {} at {}: {}.", card.rank, card.address.text(),
                                std::generic_category().message(error)));
  }
  Channel channel(std::move(socket));
  channel.send(wire::encode(Hello{card.token, own}));
  return channel;
}

/// None until the caller has spoken. Nonsense gives a Hello without a token.
std::optional<Hello> hello_from(Channel& caller) {
  try {
    if (const auto frame = caller.poll(sizeof(Hello))) return wire::decode<Hello>(*frame);
    return caller.closed() ? std::optional(Hello{}) : std::nullopt;
  } catch (const FormatError&) {
    return Hello{};
  }
}

}  // namespace

std::string desertion_of(const std::vector<int>& ranks) {
  return list_ranks(ranks) + " died, exited or shut down.";
}

Forum::Forum(const Entrance& entrance, const Members& members, Seconds timeout,
             const std::function<void()>& check)
    : own_(members.own),
      peers_(members.size() - 1),
      bell_(check_system(::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "create an event")) {
  for (std::size_t rank = 0; rank < members.size(); ++rank) {
    if (rank != own_) peer_for(rank).name = members.names[rank];
  }
  Mesh mesh(entrance.forum, members.near_at(&Card::forum_address), members.own_near, timeout,
            check);
  for (std::size_t near = 0; near < mesh.size(); ++near) {
    if (near != mesh.rank()) peer_for(members.near[near]).link = mesh.release(near);
  }
  connect_hosts(entrance, members, timeout, check);
}

/// Each calls the lower ranks. Their backlogs hold the calls, so nobody waits in a circle.
void Forum::connect_hosts(const Entrance& entrance, const Members& members, Seconds timeout,
                          const std::function<void()>& check) {
  for (std::size_t rank = 0; rank < own_; ++rank) {
    if (members.is_near(rank)) continue;
    peer_for(rank).link.channel = call(members.cards[rank], own_, timeout, check);
  }
  std::list<Channel> callers;
  for (const auto start = Clock::now();; check()) {
    std::vector<int> absent;
    for (const Peer& peer : peers_) {
      if (!peer.link.channel) absent.push_back(peer.name);
    }
    if (absent.empty()) return;
    if (Clock::now() - start > timeout) {
      throw JobFailed(
          fmt::format("{} did not connect within {:g} s.", list_ranks(absent), timeout.count()));
    }
    std::vector<pollfd> requests = {{.fd = entrance.listener.get(), .events = POLLIN}};
    for (const Channel& caller : callers) requests.push_back({.fd = caller.fd(), .events = POLLIN});
    nap_on(requests);
    while (Fd socket = accept_from(entrance.listener)) {
      if (callers.size() == members.size() + kMostStrangers) callers.pop_front();
      callers.emplace_back(std::move(socket));
    }
    for (auto caller = callers.begin(); caller != callers.end();) {
      const std::optional<Hello> hello = hello_from(*caller);
      if (hello && hello->token == entrance.card.token && hello->rank > own_ &&
          hello->rank < members.size()) {
        peer_for(hello->rank).link.channel = std::move(*caller);
      }
      caller = hello ? callers.erase(caller) : std::next(caller);
    }
  }
}

void Forum::send_to_all(const std::string& frame) {
  for (Peer& peer : peers_) {
    peer.link.channel->post(frame);
    peer.sending = !peer.link.channel->flush();
  }
}

void Forum::speak(News news) {
  Frame frame = std::move(news);
  send_to_all(wire::encode(frame));
  spoken_ = std::get<News>(std::move(frame));
}

bool Forum::read_one(Peer& peer) {
  if (peer.link.gone) return false;
  const std::optional<std::string> bytes = peer.link.channel->poll();
  if (!bytes) return peer.link.gone = peer.link.channel->closed() || peer.process_ended;
  Frame frame = wire::decode<Frame>(*bytes);
  if (News* news = std::get_if<News>(&frame)) {
    peer.heard.push_back(std::move(*news));
  } else {
    peer.failure = std::get<std::string>(std::move(frame));
    peer.link.gone = true;
  }
  return true;
}

bool Forum::listen() {
  bool changed = false;
  for (Peer& peer : peers_) {
    if (peer.sending && (peer.link.channel->flush() || peer.link.gone)) {
      peer.sending = false;
      changed = true;
    }
    if (peer.is_awaited() && read_one(peer)) changed = true;
  }
  return changed;
}

void Forum::await() {
  std::vector<pollfd> requests;
  for (const Peer& peer : peers_) {
    const auto events = static_cast<short>(peer.sending ? POLLIN | POLLOUT : POLLIN);
    requests.push_back({.fd = peer.is_awaited() ? peer.link.channel->fd() : -1, .events = events});
    requests.push_back({.fd = peer.is_awaited() ? peer.link.process.get() : -1, .events = POLLIN});
  }
  requests.push_back({.fd = bell_.get(), .events = POLLIN});
  nap_on(requests);
  for (std::size_t i = 0; i < peers_.size(); ++i) {
    if (requests[(2 * i) + 1].revents != 0) peers_[i].process_ended = true;
  }
  if (eventfd_t rings = 0; requests.back().revents != 0) ::eventfd_read(bell_.get(), &rings);
}

void Forum::wake() {
  ::eventfd_write(bell_.get(), 1);
}

bool Forum::begun() const {
  return std::ranges::any_of(peers_, [](const Peer& peer) { return !peer.heard.empty(); });
}

std::vector<int> Forum::silent() const {
  std::vector<int> names;
  for (const Peer& peer : peers_) {
    if (peer.heard.empty()) names.push_back(peer.name);
  }
  return names;
}

std::optional<std::vector<News>> Forum::conclude() {
  if (!spoken_ || std::ranges::any_of(peers_, &Peer::is_awaited)) return std::nullopt;
  std::vector<News> round;
  round.reserve(peers_.size() + 1);
  for (Peer& peer : peers_) {
    round.push_back(std::move(peer.heard.front()));
    peer.heard.pop_front();
  }
  round.insert(round.begin() + static_cast<std::ptrdiff_t>(own_), std::move(*spoken_));
  spoken_.reset();
  return round;
}

void Forum::throw_if_deserted() const {
  std::vector<int> lost;
  for (const Peer& peer : peers_) {
    if (!peer.link.gone || !peer.heard.empty()) continue;
    if (peer.failure) throw JobFailed(*peer.failure);
    lost.push_back(peer.name);
  }
  if (!lost.empty()) throw JobFailed(desertion_of(lost));
}

void Forum::throw_if_failed() {
  for (Peer& peer : peers_) {
    while (read_one(peer)) {
    }
    if (peer.failure) throw JobFailed(*peer.failure);
  }
}

void Forum::leave(const std::optional<std::string>& failure) {
  for (Peer& peer : peers_) {
    try {
      if (failure) peer.link.channel->post(wire::encode(Frame{*failure}));
      peer.link.channel->flush();
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the others must still be told.
    }
    ::shutdown(peer.link.channel->fd(), SHUT_WR);
  }
}

}  // namespace ripstop::named
