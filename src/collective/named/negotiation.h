// Which operations are ready, and in what order. A state machine without I/O.
//
// Every rank runs its own copy on the same news, so all reach the same verdicts and none has to
// ask another. A request on which all ranks once agreed is cached. From then on it is announced as
// the number of its slot, and is neither sent nor compared again.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <map>
#include <string>
#include <unordered_map>
#include <variant>
#include <vector>

#include "collective/named/request.h"

namespace ripstop::named {

using Clock = std::chrono::steady_clock;

using Announcement = std::variant<std::uint32_t, Request>;
/// What one rank has submitted since the round before.
using News = std::vector<Announcement>;

struct Verdict {
  Requests requests;
  std::vector<Clock::time_point> heard;  ///< When each of them came.
  std::size_t last = 0;                  ///< The rank that made it ready.
  bool cached = true;                    ///< No rank had to send its request.
  std::string objection;                 ///< If not empty, it must not run.

  /// That of the first rank that has not joined.
  [[nodiscard]] const Request& request() const;
};

class Negotiation {
 public:
  /// `ranks` are the members' ranks in the whole job. All must give the same arguments.
  Negotiation(std::vector<int> ranks, std::size_t cache_slots);

  /// Valid only for the next `settle`.
  [[nodiscard]] Announcement announce(const Request& request) const;

  /// Takes one round: the news of each rank. Returns what has become ready.
  std::vector<Verdict> settle(std::vector<News> round, Clock::time_point now);

  /// For the oldest open operation of this name, the ranks that have submitted it, and those that
  /// it waits for. Both are empty if there is none.
  struct Attendance {
    std::vector<int> present;
    std::vector<int> missing;
  };
  [[nodiscard]] Attendance attendance(const std::string& name) const;

 private:
  using Queues = std::map<std::string, std::deque<Verdict>>;

  void hear(std::size_t rank, Announcement announcement, Clock::time_point now);
  [[nodiscard]] bool awaits(const Verdict& open, std::size_t rank) const;
  void release(Queues::iterator queue, std::size_t last);
  void remember(const Verdict& verdict);

  std::vector<int> ranks_;
  std::vector<bool> joined_;
  Queues open_;
  std::vector<Verdict> ready_;
  Requests slots_;
  std::size_t next_slot_ = 0;
  std::unordered_map<std::string, std::uint32_t> slot_of_;  ///< By a request's encoding.
};

}  // namespace ripstop::named
