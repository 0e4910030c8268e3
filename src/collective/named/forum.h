// Sockets between all ranks of a process set, on which they tell each other their news.
//
// In a round, every rank sends its news to every other, once. Any rank may begin the next round.
// Nothing here blocks but `await`, and no thread stands between a socket and its reader.
#pragma once

#include <cstddef>
#include <deque>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "base/fd.h"
#include "collective/mesh.h"
#include "collective/named/entrance.h"
#include "collective/named/negotiation.h"

namespace ripstop::named {

/// The words for ranks that have hung up without a reason.
std::string desertion_of(const std::vector<int>& ranks);

/// For one thread at a time, except for `wake`.
class Forum {
 public:
  /// Blocks until all have connected. `check` runs now and then in that wait, and may throw.
  Forum(const Entrance& entrance, const Members& members, Seconds timeout,
        const std::function<void()>& check);

  /// Gives this rank's news for the present round.
  void speak(News news);
  /// Takes in what has arrived for the present round. Returns whether anything has changed.
  bool listen();
  /// Sleeps until `listen` may find something, `wake` is called, or a nap's time has passed.
  void await();
  void wake();

  /// Whether another rank has spoken in the present round.
  [[nodiscard]] bool begun() const;
  /// The ranks that have not, by their ranks in the whole job.
  [[nodiscard]] std::vector<int> silent() const;
  /// Everybody's news, if this rank has spoken and all have been heard. That ends the round.
  std::optional<std::vector<News>> conclude();

  /// Throws JobFailed if a rank that has not spoken never will.
  void throw_if_deserted() const;
  /// Throws JobFailed if any rank has given up, even in a later round.
  void throw_if_failed();
  /// Whether that rank of the set had hung up by then.
  bool has_left(std::size_t rank) { return rank != own_ && peer_for(rank).link.gone; }
  /// Hangs up. A `failure` is passed on, so that all ranks name the first cause.
  void leave(const std::optional<std::string>& failure);

 private:
  struct Peer {
    int name = 0;
    Mesh::Peer link;
    std::deque<News> heard;
    std::optional<std::string> failure;
    bool sending = false;
    bool process_ended = false;

    [[nodiscard]] bool is_awaited() const { return heard.empty() || sending; }
  };

  void connect_hosts(const Entrance& entrance, const Members& members, Seconds timeout,
                     const std::function<void()>& check);
  Peer& peer_for(std::size_t rank) { return peers_[rank - (rank > own_ ? 1 : 0)]; }
  void send_to_all(const std::string& frame);
  static bool read_one(Peer& peer);

  std::size_t own_;
  std::vector<Peer> peers_;  ///< In the order of the ranks, without this one.
  std::optional<News> spoken_;
  Fd bell_;
};

}  // namespace ripstop::named
