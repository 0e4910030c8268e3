// The hub's side of secure aggregation. It does no I/O, and knows no time.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <stop_token>
#include <string>
#include <utility>
#include <vector>

#include "federated/message.h"
#include "federated/method.h"
#include "federated/secure/group.h"
#include "federated/secure/shamir.h"

namespace ripstop::federated {

/// What takes the masks off a sum. For each node it has the shares of one secret only.
struct Opening {
  Group group;
  Files uploads;  ///< By counted node.
  std::vector<std::size_t> holders;
  /// In the order of `holders`: of a counted node's seed, and of any other's masking key.
  std::map<std::string, std::vector<Share>> shares;
};

/// Like `aggregate`, with the masked updates of `opening`. Throws Error.
Files aggregate_masked(const Aggregation& aggregation, const Opening& opening, const Spool& spool,
                       const std::stop_token& stop = {});

/// One attempt at a sum.
class Collector {
 public:
  /// `attempt` is new each time. The sum must have at least `least` updates.
  Collector(std::string attempt, Names nodes, std::uint64_t least);

  [[nodiscard]] Phase phase() const { return phase_; }
  /// Those that have yet to answer in this phase.
  [[nodiscard]] const Names& awaited() const { return awaited_; }
  /// Whether that node's update stays in the sum without it.
  [[nodiscard]] bool counts(const std::string& node) const { return uploads_.contains(node); }
  /// Whether enough nodes would be left without that one.
  [[nodiscard]] bool can_spare(const std::string& node) const;
  /// Why the attempt cannot succeed, if it cannot.
  [[nodiscard]] std::optional<std::string> shortfall() const;

  /// `attempt`, `phase` and `content`.
  [[nodiscard]] json::object request_for(const std::string& node) const;
  /// Whether it answers the present request, and not an earlier one.
  [[nodiscard]] bool expects(const std::string& node, const Message& answer) const;
  /// `fingerprint` is that of the node's enrolled key. Throws FormatError.
  void take(const std::string& node, const std::string& fingerprint, const Message& answer);
  /// An update that has come stays in the sum, unless it is `withdrawn` before that is announced.
  void drop(const std::string& node, bool withdrawn = false);
  /// A node for which the group is getting too small, if there is one, and the words for that.
  [[nodiscard]] std::optional<std::pair<std::string, std::string>> unsatisfied() const;

  /// Begins the next phase, once nobody is awaited. After the last, it returns the opening. Throws
  /// FormatError.
  std::optional<Opening> proceed();

 private:
  [[nodiscard]] std::size_t needed() const;
  [[nodiscard]] json::object sealed_in(const std::string& node, const json::value& content) const;
  [[nodiscard]] std::map<std::string, Share> shares_in(const json::value& content) const;
  [[nodiscard]] Names counted() const;
  [[nodiscard]] Opening opening() const;

  std::string attempt_;
  std::uint64_t least_;
  Phase phase_ = Phase::kKeys;
  Names awaited_;
  Names answered_;
  Group::Members keys_;
  std::optional<Group> group_;
  std::map<std::string, json::object> sealed_;  // By sender, then by recipient.
  Files uploads_;
  json::object signatures_;
  std::map<std::string, std::map<std::string, Share>> revealed_;  // By holder, then by owner.
};

}  // namespace ripstop::federated
