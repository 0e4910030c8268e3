#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>

#include "federated/hub/effects.h"

namespace ripstop::federated {

/// A researcher's `round` message.
struct RoundRequest {
  std::string ticket;                         ///< The same when it asks again for the same round.
  json::object work;                          ///< For all nodes. The hub does not look into it.
  std::map<std::string, json::object> nodes;  ///< Likewise for each.
  bool trains = true;
  std::uint64_t least = 1;  ///< Of the nodes, that must be counted.
  std::optional<Millis> deadline;
  Millis patience{0};            ///< With a node or a researcher that is not connected.
  std::optional<Method> method;  ///< Without one, the researcher gets the updates.
  std::map<std::string, std::uint64_t> parts;  ///< Their ids.
  /// With secure aggregation, the fewest updates in the sum. `least` is then of those that train.
  std::optional<std::uint64_t> least_summed;

  /// Throws FormatError.
  static RoundRequest from(const Message& message);
};

/// One round of one experiment, from its tasks to its outcome. Each node has one seat, which is
/// decided once; so however often an update is sent, it counts once or not at all.
///
/// With secure aggregation the updates stay at the nodes until all have trained, and a Collector
/// then sums them. A node that restarts in between has lost its update, and trains again.
class Round {
 public:
  /// `serial` is unique within the hub's life, and `experiment` among its researchers.
  Round(Floor& floor, std::uint64_t serial, std::string experiment, Member researcher,
        RoundRequest request, Files parts);

  [[nodiscard]] std::uint64_t serial() const { return serial_; }
  [[nodiscard]] const RoundRequest& request() const { return request_; }
  [[nodiscard]] const std::optional<Message>& outcome() const { return outcome_; }
  [[nodiscard]] bool awaits(const std::string& node) const;
  [[nodiscard]] std::uint64_t allowance(const std::string& node) const;

  /// The node has connected. If it `holds` the task already, it need not get the files again.
  void greet(const std::string& node, bool holds);
  void take_result(const std::string& node, const Message& result);
  /// To a request of secure aggregation.
  void take_answer(const std::string& node, const Message& answer);
  void take_verdict(const std::string& node, const std::optional<std::string>& fault);
  void take_reduction(Files parts, const std::string& error);
  /// Applies the time, and revocations.
  void advance();
  void cancel();

  /// When `advance` is next due.
  [[nodiscard]] std::optional<Millis> alarm() const;

 private:
  enum class State : std::uint8_t { kAwaited, kChecking, kCounted, kFailed };
  struct Seat {
    State state = State::kAwaited;
    json::object reply;
    Blob update;
  };

  static void fail(Seat& seat, const std::string& message);
  [[nodiscard]] std::uint64_t count(State state) const;
  [[nodiscard]] bool waits_for(const std::string& node) const;
  [[nodiscard]] json::object head_of(std::string_view type) const;
  void send_task(const std::string& node, bool holds);
  void ask(const std::string& node);
  void take_restart(const std::string& node);
  void leave_out(const std::string& node, const std::string& cause, bool withdrawn = false);
  void settle();
  void settle_sum();
  void abandon(const std::string& error);
  void release();
  void end(Files files, const std::string& error);

  Floor& floor_;
  std::uint64_t serial_;
  std::string experiment_;
  Member researcher_;
  RoundRequest request_;
  Files parts_;
  Millis begun_;
  Millis asked_;  // When the nodes were given their present work.
  std::map<std::string, Seat> seats_;
  std::optional<Collector> sum_;
  int attempts_ = 0;
  bool collecting_ = true;
  std::optional<Message> outcome_;
};

}  // namespace ripstop::federated
