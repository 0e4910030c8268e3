#pragma once

#include <deque>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <unordered_map>
#include <vector>

#include "cluster/archive.h"
#include "cluster/peer.h"
#include "cluster/protocol.h"

namespace ripstop {

/// The coordinator, and its links to the job's hosts. Its own host is one of them, and differs only
/// in that messages are passed by a call.
///
/// At first it only gathers hosts. A host has one link at a time, so two chairs cannot both count
/// it towards a quorum.
class Chair {
 public:
  /// Neither may destroy the chair.
  struct Hooks {
    std::function<void(const ToHost&, Attachments)> obey;
    /// It has lost its quorum, and does nothing more.
    std::function<void(const std::string& reason)> resigned;
  };

  Chair(EventLoop& loop, RunSettings settings, Archive& archive, HostId self, Hooks hooks);

  /// `peer` is none for the chair's own host.
  void welcome(const Hello& hello, std::optional<Peer> peer);
  [[nodiscard]] std::set<HostId> gathered() const;

  /// Starts a job, or resumes it from a checkpoint.
  void found(Replica replica, const std::vector<Event>& opening);
  /// Goes on with a job whose workers may still be there. `dead` hosts have no say any more.
  void take_over(Replica replica, const std::set<HostId>& dead);
  [[nodiscard]] bool begun() const { return coordinator_.has_value(); }
  [[nodiscard]] bool leads() const { return coordinator_ && !over_; }

  void receive(HostId host, const ToChair& message, Attachments attachments);
  void tick(Millis elapsed);
  void abort(const Outcome& outcome);
  /// Whether the other hosts have all hung up, as they do once they know of the end.
  [[nodiscard]] bool alone() const { return links_.size() == 1 && parting_.empty(); }

 private:
  struct Link {
    Hello hello;
    std::optional<Peer> peer;
    std::uint64_t changes = 0;       // That it has confirmed.
    std::set<BufferId> copied;       // Since the last sweep.
    std::optional<std::string> end;  // Why the connection is gone.
  };

  void begin(const std::vector<Event>& opening);
  [[nodiscard]] std::optional<std::string> objection(const Hello& hello) const;
  void relocate(const std::string& ip);
  void seat(Link& link);
  HostEntry entry_of(Link& link);
  void review();
  void drop(HostId host, const std::string& reason);
  void bench(HostId reporter, HostId other);
  void part_with(HostId host, const ToHost& last_word);
  void amend(const std::function<void(Charter&)>& change);
  void confirm();

  void hear(HostId host, const FromWorker& word, Attachments attachments);
  void note_kept(HostId host);
  [[nodiscard]] std::string status() const;
  void tell(const std::function<void(Coordinator&)>& input);
  void deliver(const Send& order);
  void keep(const Save& save);
  void release(const Release& order);
  void log(const Event& event);
  void announce(const ToHost& message);
  void send(HostId host, const ToHost& message, const std::vector<BufferId>& needed = {});
  void transmit(Link& link, const ToHost& message, Attachments attachments);

  EventLoop& loop_;
  RunSettings settings_;
  Archive& archive_;
  HostId self_;
  Hooks hooks_;
  Replica replica_;
  std::optional<Coordinator> coordinator_;
  std::map<HostId, Link> links_;
  std::map<HostId, Peer> parting_;
  std::unordered_map<WorkerId, HostId> homes_;
  std::map<BufferId, Fd> uploads_;
  std::deque<std::set<HostId>> saves_;  // Who has yet to answer each Keep.
  std::uint64_t amended_at_ = 0;
  bool may_repeat_step_ = false;
  bool applying_ = false;
  bool over_ = false;
  EventLoop::Watch review_;
};

}  // namespace ripstop
