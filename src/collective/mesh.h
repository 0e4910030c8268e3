// Sockets between all the ranks of a group. They tell who is alive, and carry descriptors and
// messages from one rank to another.
#pragma once

#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "base/fd.h"
#include "net/channel.h"

namespace ripstop {

using Seconds = std::chrono::duration<double>;

/// How long a sleeping rank goes without looking for a reason to give up.
inline constexpr std::chrono::milliseconds kNapTime{20};

/// "rank 1", or "ranks 1, 2".
std::string list_ranks(const std::vector<int>& names);

/// Where a rank awaits its peers: an abstract Unix socket, which serves only the same user.
class Doorway {
 public:
  Doorway();

  [[nodiscard]] const std::string& address() const { return address_; }
  [[nodiscard]] const Fd& socket() const { return socket_; }

 private:
  std::string address_;
  Fd socket_;
};

struct GroupMember {
  std::string address;  ///< That of its Doorway.
  int name = 0;         ///< The rank that errors call it by, such as its rank in the whole job.
};

/// A message, once there is one, for the receive that was posted for it.
struct Delivery {
  std::optional<std::size_t> source;  ///< Until it has arrived, none stands for any rank.
  std::int64_t tag = 0;
  bool arrived = false;
  std::string small;
  std::unique_ptr<Mapping> large;
};

/// Thread-safe. A thread of its own takes in all that arrives, so a send needs no matching receive
/// in order to finish. Faults of peers are thrown as JobFailed.
class Mesh {
 public:
  struct Peer {
    std::optional<Channel> channel;
    Fd process;  ///< Forked children hold the socket open, so its end alone cannot show a death.
    bool gone = false;
  };

  /// Blocks until all have connected. `check` runs now and then in waits, and may throw.
  Mesh(const Doorway& doorway, std::vector<GroupMember> members, std::size_t rank, Seconds timeout,
       std::function<void()> check);
  ~Mesh();

  [[nodiscard]] std::size_t rank() const { return rank_; }
  [[nodiscard]] std::size_t size() const { return members_.size(); }
  [[nodiscard]] int name(std::size_t rank) const { return members_[rank].name; }
  /// Whether `peer` has died or left.
  [[nodiscard]] bool gone(std::size_t peer);

  /// Returns the `file` that rank 0 gives. All must call this once, before `start`.
  Fd share(Fd file, Seconds timeout);
  /// Gives up the connection to `peer`, for a user that needs no mesh but its sockets.
  Peer release(std::size_t peer) { return std::exchange(peers_[peer], {}); }
  /// Starts to take in messages and to watch the peers.
  void start();
  /// Leaves the group. What was sent can still be received.
  void close();

  /// Copies `bytes` on their way. Messages with the same source and tag keep their order.
  void send(std::size_t peer, std::int64_t tag, std::span<const std::byte> bytes, Seconds timeout);
  /// Claims the first message from `source`, or from any rank, that no earlier call has claimed.
  std::shared_ptr<Delivery> post_receive(std::optional<std::size_t> source, std::int64_t tag);
  /// Whether `receive` would end at once.
  bool settled(const Delivery& delivery);
  /// Waits for the message, copies it, and returns its source. Throws MismatchError for another
  /// size.
  std::size_t receive(const Delivery& delivery, std::span<std::byte> bytes, Seconds timeout);

 private:
  void check_peer(std::size_t peer) const;
  std::string await_frame(Channel& channel, const std::string& who, Seconds timeout);
  void greet(Channel& channel);
  void admit(Channel channel, const std::string& who, Seconds timeout);
  void watch();
  void take_in(std::size_t source, bool ended);
  [[nodiscard]] bool hopeless(const Delivery& delivery) const;

  std::vector<GroupMember> members_;
  std::size_t rank_;
  std::function<void()> check_;
  int owner_pid_;
  std::vector<Peer> peers_;
  std::mutex sending_;
  std::mutex mutex_;  ///< For what follows, every Delivery, and `gone` of each peer.
  std::condition_variable changed_;
  std::list<std::shared_ptr<Delivery>> posted_;
  std::list<std::shared_ptr<Delivery>> unclaimed_;
  std::string own_fault_;
  std::unique_ptr<std::thread> watcher_;
};

}  // namespace ripstop
