#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>

#include "federated/hub/effects.h"

namespace ripstop::federated {

/// Researchers' questions to the nodes that are online, such as which data sets they have.
class Polls {
 public:
  static constexpr Millis kAnswerTime{10'000};
  static constexpr std::size_t kMostAnswerBytes = std::size_t{256} << 10;
  static constexpr int kMostOpen = 256;  ///< Of one connection.

  explicit Polls(Floor& floor) : floor_(floor) {}

  // These two throw FormatError.
  void open(ConnectionId asker, const Member& researcher, const Message& question);
  void take_answer(const std::string& node, const Message& answer);

  /// Closes those for which no node that is still online has time left.
  void advance();
  [[nodiscard]] std::optional<Millis> alarm() const;

 private:
  struct Poll {
    ConnectionId asker;
    std::string ticket;
    Millis until;
    std::map<std::string, ConnectionId> awaited;
    json::object answers;
  };

  Floor& floor_;
  std::map<std::uint64_t, Poll> polls_;  // By number, which is also by age.
  std::uint64_t opened_ = 0;
};

}  // namespace ripstop::federated
