#include "collective/mesh.h"

#include <poll.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <random>
#include <tuple>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "net/wire.h"
#include "ripstop/errors.h"

namespace ripstop {
namespace {

using Clock = std::chrono::steady_clock;

/// Longer messages travel in a memory file of their own.
constexpr std::size_t kMostEnclosedBytes = 128 << 10;

struct Hello {
  std::uint64_t rank = 0;
  bool with_process = false;
};

struct Letter {
  std::int64_t tag = 0;
  bool in_file = false;
  std::string bytes;
};

Fd new_socket() {
  return Fd(check_system(::socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0),
                         "create a socket"));
}

/// Calls `bind` or `connect` with an abstract address.
int at_address(decltype(&::connect) call, const Fd& socket, const std::string& name) {
  sockaddr_un address{.sun_family = AF_UNIX};
  const std::size_t length = name.copy(&address.sun_path[1], sizeof address.sun_path - 1);
  return call(socket.get(), reinterpret_cast<const sockaddr*>(&address),
              static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + 1 + length));
}

bool same_user(const Fd& socket) {
  ucred peer{};
  socklen_t size = sizeof peer;
  check_system(::getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size),
               "identify a peer");
  return peer.uid == ::geteuid();
}

void nap_on(int fd, short events) {
  pollfd request{.fd = fd, .events = events};
  ::poll(&request, 1, static_cast<int>(kNapTime.count()));
}

JobFailed absent(std::string_view who, Seconds timeout) {
  return JobFailed{fmt::format("{} did not join the group within {:g} s.", who, timeout.count())};
}

bool matches(const Delivery& posted, const Delivery& message) {
  return posted.tag == message.tag && (!posted.source || posted.source == message.source);
}

}  // namespace

std::string list_ranks(const std::vector<int>& names) {
  return fmt::format("rank{} {}", names.size() > 1 ? "s" : "", fmt::join(names, ", "));
}

Doorway::Doorway() : socket_(new_socket()) {
  std::random_device random;
  address_ = fmt::format("ripstop-group-{:08x}{:08x}{:08x}", random(), random(), random());
  check_system(at_address(&::bind, socket_, address_), "open a group's socket");
  check_system(::listen(socket_.get(), SOMAXCONN), "open a group's socket");
}

Mesh::Mesh(const Doorway& doorway, std::vector<GroupMember> members, std::size_t rank,
           Seconds timeout, std::function<void()> check)
    : members_(std::move(members)),
      rank_(rank),
      check_(std::move(check)),
      owner_pid_(::getpid()),
      peers_(size()) {
  if (rank >= size()) throw UsageError(fmt::format("a group of {} has no rank {}.", size(), rank));
  const auto who = [&](std::size_t peer) { return fmt::format("rank {}", name(peer)); };

  // Each calls the lower ranks. Their backlogs hold the calls, so nobody waits in a circle.
  std::vector<Channel> called;
  for (std::size_t peer = 0; peer < rank; ++peer) {
    Fd socket = new_socket();
    if (at_address(&::connect, socket, members_[peer].address) < 0) {
      throw JobFailed(fmt::format("cannot reach {}: {}.", who(peer), errno_text()));
    }
    if (!same_user(socket)) throw JobFailed(who(peer) + " belongs to another user.");
    greet(called.emplace_back(std::move(socket)));
  }
  const auto start = Clock::now();
  for (std::size_t peer = rank + 1; peer < size(); ++peer) {
    while (!peers_[peer].channel) {
      Fd socket(::accept4(doorway.socket().get(), nullptr, nullptr, SOCK_CLOEXEC));
      if (!socket && (errno == EMFILE || errno == ENFILE)) check_system(-1, "accept a peer");
      if (socket && same_user(socket)) {
        Channel channel(std::move(socket));
        greet(channel);
        admit(std::move(channel), "a rank above " + who(rank), timeout);
        continue;
      }
      if (Clock::now() - start > timeout) throw absent(who(peer), timeout);
      nap_on(doorway.socket().get(), POLLIN);
      check_();
    }
  }
  for (std::size_t peer = 0; peer < rank; ++peer)
    admit(std::move(called[peer]), who(peer), timeout);
}

Mesh::~Mesh() {
  close();
  if (::getpid() != owner_pid_) {
    std::ignore = watcher_.release();  // A forked child has no such thread to join.
  } else if (watcher_) {
    watcher_->join();
  }
}

void Mesh::greet(Channel& channel) {
  Fd process(static_cast<int>(::syscall(SYS_pidfd_open, ::getpid(), 0)));  // From Linux 5.3.
  const Hello hello{rank_, static_cast<bool>(process)};
  channel.send(wire::encode(hello), std::move(process));
}

void Mesh::admit(Channel channel, const std::string& who, Seconds timeout) {
  const auto hello = wire::decode<Hello>(await_frame(channel, who, timeout));
  if (hello.rank >= size() || hello.rank == rank_ || peers_[hello.rank].channel) {
    throw MismatchError(
        fmt::format("rank {} of a group of {} is taken or does not exist.", hello.rank, size()));
  }
  if (hello.with_process) peers_[hello.rank].process = channel.take_attachment();
  peers_[hello.rank].channel = std::move(channel);
}

std::string Mesh::await_frame(Channel& channel, const std::string& who, Seconds timeout) {
  const auto start = Clock::now();
  while (true) {
    if (std::optional<std::string> frame = channel.receive(kNapTime)) return std::move(*frame);
    if (channel.closed()) throw JobFailed(who + " died or left while the group was forming.");
    if (Clock::now() - start > timeout) throw absent(who, timeout);
    check_();
  }
}

Fd Mesh::share(Fd file, Seconds timeout) {
  if (rank_ != 0) {
    await_frame(*peers_[0].channel, fmt::format("rank {}", name(0)), timeout);
    return peers_[0].channel->take_attachment();
  }
  for (Peer& peer : peers_) {
    if (peer.channel) peer.channel->send("memory", file.duplicate());
  }
  return file;
}

void Mesh::start() {
  watcher_ = std::make_unique<std::thread>([this] {
    try {
      watch();
    } catch (const std::exception& error) {
      const std::scoped_lock lock(mutex_);
      own_fault_ = error.what();
      close();
    }
  });
}

void Mesh::close() {
  if (::getpid() != owner_pid_) return;
  for (const Peer& peer : peers_) {
    if (peer.channel) ::shutdown(peer.channel->fd(), SHUT_RDWR);
  }
}

/// Ends when all peers are gone, which `close` brings about.
void Mesh::watch() {
  std::vector<pollfd> requests;
  for (const Peer& peer : peers_) {
    requests.push_back({.fd = peer.channel ? peer.channel->fd() : -1, .events = POLLIN});
    requests.push_back({.fd = peer.process.get(), .events = POLLIN});
  }
  std::size_t left = size() - 1;
  // The first pass does not wait, since a channel may have read ahead during the greeting.
  for (int timeout_ms = 0; left > 0; timeout_ms = -1) {
    if (::poll(requests.data(), requests.size(), timeout_ms) < 0) continue;
    for (std::size_t peer = 0; peer < size(); ++peer) {
      pollfd& socket = requests[2 * peer];
      pollfd& process = requests[(2 * peer) + 1];
      if (socket.fd < 0 || (timeout_ms < 0 && (socket.revents | process.revents) == 0)) continue;
      take_in(peer, process.revents != 0);
      if (gone(peer)) {
        socket.fd = process.fd = -1;
        --left;
      }
    }
  }
}

void Mesh::take_in(std::size_t source, bool ended) {
  Channel& channel = *peers_[source].channel;
  while (const std::optional<std::string> frame = channel.poll()) {
    auto letter = wire::decode<Letter>(*frame);
    Delivery message{source, letter.tag, true, std::move(letter.bytes)};
    if (letter.in_file) {
      message.large = std::make_unique<Mapping>(channel.take_attachment(), Mapping::Access::kRead);
    }
    const std::scoped_lock lock(mutex_);
    const auto claim = std::ranges::find_if(
        posted_, [&](const auto& posted) { return matches(*posted, message); });
    if (claim == posted_.end()) {
      unclaimed_.push_back(std::make_shared<Delivery>(std::move(message)));
    } else {
      **claim = std::move(message);
      posted_.erase(claim);
      changed_.notify_all();
    }
  }
  const std::scoped_lock lock(mutex_);
  peers_[source].gone = ended || channel.closed();
}

bool Mesh::gone(std::size_t peer) {
  const std::scoped_lock lock(mutex_);
  if (!own_fault_.empty()) throw JobFailed(own_fault_);
  return peers_[peer].gone;
}

void Mesh::check_peer(std::size_t peer) const {
  if (peer >= size() || peer == rank_) {
    throw UsageError(fmt::format("rank {} of a group of {} has no peer {}.", rank_, size(), peer));
  }
}

void Mesh::send(std::size_t peer, std::int64_t tag, std::span<const std::byte> bytes,
                Seconds timeout) {
  check_peer(peer);
  Letter letter{tag, bytes.size() > kMostEnclosedBytes};
  Fd file;
  if (letter.in_file) {
    file = create_memory_file(bytes.size());
    if (write_fully(file, bytes) < bytes.size()) check_system(-1, "fill shared memory");
  } else {
    letter.bytes = text_of(bytes);
  }
  const auto require_alive = [&] {
    if (!gone(peer)) return;
    throw JobFailed(fmt::format("cannot send to rank {}: it has died or left.", name(peer)));
  };
  require_alive();
  const std::scoped_lock lock(sending_);
  Channel& channel = *peers_[peer].channel;
  channel.post(wire::encode(letter), std::move(file));
  for (const auto start = Clock::now(); !channel.flush(); nap_on(channel.fd(), POLLOUT)) {
    check_();
    require_alive();
    if (Clock::now() - start > timeout) {
      throw JobFailed(fmt::format("rank {} took no message for {:g} s. It may be suspended.",
                                  name(peer), timeout.count()));
    }
  }
}

std::shared_ptr<Delivery> Mesh::post_receive(std::optional<std::size_t> source, std::int64_t tag) {
  if (source) check_peer(*source);
  auto posted = std::make_shared<Delivery>(Delivery{source, tag});
  const std::scoped_lock lock(mutex_);
  const auto found = std::ranges::find_if(
      unclaimed_, [&](const auto& message) { return matches(*posted, *message); });
  if (found == unclaimed_.end()) return posted_.emplace_back(std::move(posted));
  posted = std::move(*found);
  unclaimed_.erase(found);
  return posted;
}

bool Mesh::hopeless(const Delivery& delivery) const {
  if (!own_fault_.empty()) return true;
  if (delivery.source) return peers_[*delivery.source].gone;
  return std::ranges::all_of(peers_, [](const Peer& peer) { return peer.gone || !peer.channel; });
}

bool Mesh::settled(const Delivery& delivery) {
  const std::scoped_lock lock(mutex_);
  return delivery.arrived || hopeless(delivery);
}

std::size_t Mesh::receive(const Delivery& delivery, std::span<std::byte> bytes, Seconds timeout) {
  const auto start = Clock::now();
  std::unique_lock lock(mutex_);
  while (!changed_.wait_for(lock, kNapTime, [&] { return delivery.arrived; })) {
    lock.unlock();
    check_();
    lock.lock();
    if (delivery.arrived) break;
    if (!own_fault_.empty()) throw JobFailed(own_fault_);
    const std::string who =
        delivery.source ? fmt::format("rank {}", name(*delivery.source)) : "any rank";
    if (hopeless(delivery)) {
      throw JobFailed(fmt::format("cannot receive from {}: {} died or left.", who,
                                  delivery.source ? "it has" : "all have"));
    }
    if (Clock::now() - start > timeout) {
      // Or it would take the message from a later receive.
      std::erase_if(posted_, [&](const auto& posted) { return posted.get() == &delivery; });
      throw JobFailed(fmt::format("no message with tag {} came from {} within {:g} s.",
                                  delivery.tag, who, timeout.count()));
    }
  }
  lock.unlock();
  const std::span<const std::byte> message =
      delivery.large ? delivery.large->bytes() : bytes_of(delivery.small);
  if (message.size() != bytes.size()) {
    throw MismatchError(fmt::format("rank {} sent {} bytes with tag {}, but rank {} expects {}.",
                                    name(*delivery.source), message.size(), delivery.tag,
                                    name(rank_), bytes.size()));
  }
  std::ranges::copy(message, bytes.begin());
  return *delivery.source;
}

}  // namespace ripstop
